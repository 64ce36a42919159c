"""From what the user typed to a file or folder on this machine."""

import os
import re
from pathlib import Path

from lahar.models.gguf_splits import SPLIT_SUFFIX
from lahar.protocol.errors import ModelError

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<quant>[\w.-]+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin")


def locate(source: str | os.PathLike[str], *, with_weights: bool = True) -> tuple[str, Path]:
    """The model's name and its path, after downloading it if it is a Hugging Face id."""
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown user)
    if text and os.path.lexists(path):
        return _name_of(path), _current_snapshot(path)
    hub_id = _HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if not hub_id or text.lower().endswith(_FILE_SUFFIXES) or os.path.lexists(hub_id["owner"]):
        raise ModelError(
            f"no such file or folder: {text!r}; a model is a GGUF file, a checkpoint folder, "
            "or a Hugging Face id such as owner/name or owner/name:Q4_K_M"
        )
    from lahar.models import hub

    repo, quant = hub_id["repo"], hub_id["quant"]
    if quant:
        return text, hub.fetch_gguf(repo, quant, with_weights=with_weights)
    return text, hub.fetch_folder(repo, with_weights=with_weights)


def _current_snapshot(path: Path) -> Path:
    if not (path / "refs" / "main").is_file():
        return path
    from lahar.models import hub

    return hub.main_snapshot(path)


def _name_of(path: Path) -> str:
    # Symlinks stay unresolved: in a hub cache they lead to files named by their hashes.
    name = SPLIT_SUFFIX.sub("", Path(os.path.normpath(path.absolute())).name).removesuffix(".gguf")
    return name.encode(errors="replace").decode() or "model"
