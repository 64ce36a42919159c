"""From what the user typed to a file or folder on this machine."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from lahar.models.assumed_tensors import assumed_checkpoint
from lahar.models.checkpoint import Checkpoint
from lahar.models.embedding.recipe import is_embedder
from lahar.models.folder_checkpoint import CONFIG, open_folder
from lahar.models.gguf_checkpoint import open_gguf
from lahar.models.gguf_splits import SPLIT_SUFFIX
from lahar.models.safetensors_file import has_weight_files, read_folder
from lahar.protocol.errors import ModelError

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<quant>[\w.-]+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin")


def locate(
    source: str | os.PathLike[str], check: Callable[[Checkpoint], object] | None
) -> tuple[str, Path]:
    """The model's name and its path, after downloading it if it is a Hugging Face id.

    `check` sees the headers before any weights are downloaded. Without it, only the files of the
    tokenizer are.
    """
    if isinstance(found := _parsed(source), Path):
        return _name_of(found), _current_snapshot(found)
    from lahar.models import hub

    repo, quant = found["repo"], found["quant"]
    return found[0], hub.fetch_gguf(repo, quant, check) if quant else hub.fetch_folder(repo, check)


def locate_embedder(source: str) -> tuple[str, Path] | None:
    """As `locate` does, if the model embeds or reranks."""
    if isinstance(found := _parsed(source), Path):
        path = _current_snapshot(found)
        return (_name_of(found), path) if path.is_dir() and is_embedder(path) else None
    from lahar.models import hub

    folder = None if found["quant"] else hub.fetch_embedder(found["repo"])
    return (found[0], folder) if folder else None


def open_path(path: Path) -> Checkpoint:
    return open_folder(path) if path.is_dir() else open_gguf(path)


def open_headers(source: str | os.PathLike[str]) -> tuple[str, Checkpoint]:
    """The model's name, and a checkpoint that is enough to plan it. It downloads no weights."""
    if isinstance(found := _parsed(source), Path):
        name = _name_of(found.parent if found.name == CONFIG else found)
        return name, _local_headers(_current_snapshot(found))
    from lahar.models import hub

    repo, quant = found["repo"], found["quant"]
    return found[0], hub.gguf_headers(repo, quant) if quant else hub.folder_headers(repo)


def _local_headers(path: Path) -> Checkpoint:
    if path.suffix == ".json" and not path.is_dir():
        return assumed_checkpoint(path)
    if (path / CONFIG).exists() and not has_weight_files(path):
        return assumed_checkpoint(path / CONFIG)
    # Where there are values, they decide which layers may compress their KV cache.
    with suppress(ModelError):
        return open_path(path)
    if path.is_dir():
        return open_folder(path, partial(read_folder, has_tensors=False))
    return open_gguf(path, has_tensors=False)


def _parsed(source: str | os.PathLike[str]) -> Path | re.Match[str]:
    """A path that exists, or else a Hugging Face id."""
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown user)
    if text and os.path.lexists(path):
        return path
    hub_id = _HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if not hub_id or text.lower().endswith(_FILE_SUFFIXES) or os.path.lexists(hub_id["owner"]):
        raise ModelError(
            f"no such file or folder: {text!r}; a model is a GGUF file, a checkpoint folder, "
            "or a Hugging Face id such as owner/name or owner/name:Q4_K_M"
        )
    return hub_id


def _current_snapshot(path: Path) -> Path:
    if not (path / "refs" / "main").is_file():
        return path
    from lahar.models import hub

    return hub.main_snapshot(path)


def _name_of(path: Path) -> str:
    # Symlinks stay unresolved: in a hub cache they lead to files named by their hashes.
    name = SPLIT_SUFFIX.sub("", Path(os.path.normpath(path.absolute())).name).removesuffix(".gguf")
    return name.encode(errors="replace").decode() or "model"
