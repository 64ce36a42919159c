"""Which of a repository's files `owner/name:QUANT` means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from lahar.models.gguf_splits import SPLIT_SUFFIX, part_names

_DRAFTER = r"mtp|draft|drafter|eagle3|dflash"
# Elsewhere in a name, "MTP" and "imatrix" may describe a whole model.
_NO_MODEL = re.compile(
    rf"mmproj|(^|/)({_DRAFTER})/|(^|/)({_DRAFTER}|imatrix)[-._][^/]*$|^(?!.*Q\d).*imatrix\.gguf$",
    re.IGNORECASE,
)
# Unsloth's UD-Q6_K is another mix of types than Q6_K.
_VARIANT = re.compile(rf"(^|[-._])(UD|{_DRAFTER}|imatrix)[-._]", re.IGNORECASE)


def models_among(names: Iterable[str]) -> list[str]:
    """Each model's one file or first part. Drafters, projectors and imatrix files are none."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return [name for name in files if name == part_names(name)[0] and not _NO_MODEL.search(name)]


def meant_by(quant: str, names: Iterable[str]) -> str | None:
    """The plainest of the models whose name ends in `quant`."""
    ending = re.compile(rf"(^|[-._]){re.escape(quant)}$", re.IGNORECASE)
    return min(
        (name for name in models_among(names) if ending.search(_stem(name))),
        key=lambda name: (is_variant(name, quant), len(_stem(name)), len(name), name),
        default=None,
    )


def is_variant(name: str, quant: str) -> bool:
    """Whether `quant` means this file only in a repository that has no plainer one."""
    return bool(_VARIANT.search(_stem(name)[: -len(quant)]))


def _stem(name: str) -> str:
    return PurePosixPath(SPLIT_SUFFIX.sub("", name)).stem
