"""The base of every value that crosses a wire or lives in a file."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

Array: TypeAlias = np.ndarray[Any, Any]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(gt=0, lt=2**31)]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class Frozen(BaseModel):
    """An immutable record, validated when it is made. Unknown fields are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
