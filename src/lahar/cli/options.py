"""Arguments and options that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ValidationError
from typer import Argument, Option

from lahar.protocol.errors import LaharError, explain
from lahar.protocol.keys import find_key
from lahar.protocol.steps import Sampling

ModelSource = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file, a checkpoint folder, or a Hugging Face id (id:QUANT for a GGUF one).",
    ),
]
Workers = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="Start N local workers and split over all of them.",
        show_default="1",
    ),
]
Connect = Annotated[
    str | None, Option(metavar="ADDR", help="Use a running scheduler in place of local workers.")
]
Device = Annotated[
    str | None,
    Option(
        help="auto, cpu, or an index or part of a name from `lahar devices`.", show_default="auto"
    ),
]
Context = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Room for N tokens in a sequence.", show_default="as needed"),
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="Write the timing log and the reports here.")
]
Sizes = Annotated[
    list[str] | None,
    Option("--size", metavar="NAME=N", help="Fix a dynamic axis of an .onnx file."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")]
MaxTokens = Annotated[
    int | None, Option("-n", "--max-tokens", metavar="N", min=1, help="Stop after N tokens.")
]
Temperature = Annotated[float | None, Option(help="0 always takes the likeliest token.")]
TopP = Annotated[
    float | None, Option(help="Draw from the likeliest tokens that add up to this probability.")
]
TopK = Annotated[int | None, Option(help="Draw from this many of the likeliest tokens; 0 is all.")]
MinP = Annotated[float | None, Option(help="Leave out tokens below this share of the likeliest.")]
Seed = Annotated[int | None, Option(help="Makes the draws repeatable.", show_default="random")]
Speculation = Annotated[
    bool | None,
    Option(
        "--speculation/--no-speculation",
        help="Guess tokens ahead where that is faster. The answer is the same.",
    ),
]
Thinking = Annotated[
    bool | None,
    Option(
        "--thinking/--no-thinking",
        help="Whether the model reasons before it answers.",
        show_default="as its template has it",
    ),
]

KeyFile = Annotated[
    Path | None,
    Option(metavar="F", help="The cluster's key, from `lahar keygen`.", show_default="$LAHAR_KEY"),
]
AllowCustom = Annotated[
    bool, Option("--allow-custom-kernels", help="Let workers run the SPIR-V of custom nodes.")
]
KvCache = Annotated[
    Literal["f16", "tq4", "tq3"] | None,
    Option(help="How keys and values are stored.", show_default="f16"),
]
Config = Annotated[Path | None, Option(metavar="F", help="A TOML file. Flags override it.")]
Scheduler = Annotated[str, Option(metavar="ADDR", help="The scheduler.")]
Placement = Annotated[
    Literal["latency", "throughput", "spread"] | None,
    Option(help="What a model is placed for.", show_default="latency; spread with --workers"),
]


def key_in(file: Path | None) -> str | None:
    """As `connect` takes it."""
    return key.text if file and (key := find_key(file)) else None


def sampling_from(defaults: Mapping[str, Any] | None = None, /, **flags: float | None) -> Sampling:
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Sampling.model_validate({**(defaults or {}), **given})
    except ValidationError as error:
        raise LaharError(explain(error)) from None
