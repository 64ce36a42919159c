"""Downloads from Hugging Face. A file in its cache is used without asking the network."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias, TypeVar

import huggingface_hub
from huggingface_hub import CachedRepoInfo, CachedRevisionInfo, errors

from lahar.models.assumed_tensors import assumed_checkpoint
from lahar.models.checkpoint import Checkpoint
from lahar.models.embedding.embedder import Embedder
from lahar.models.embedding.recipe import is_embedder, recipe_files
from lahar.models.files import CheckpointFile, LocalFile
from lahar.models.folder_checkpoint import CONFIG, open_folder
from lahar.models.folder_config import read_config, text_settings
from lahar.models.folder_tokenizer import tokenizer_files
from lahar.models.gguf_checkpoint import gguf_checkpoint
from lahar.models.gguf_file import read_gguf
from lahar.models.gguf_names import is_variant, meant_by, models_among
from lahar.models.gguf_splits import joined, part_names
from lahar.models.gguf_tokenizer import check_supported
from lahar.models.hub_file import HubFile
from lahar.models.safetensors_file import SHARD_INDEX, WEIGHTS, Stored, read_tensors, shard_names
from lahar.models.settings import Settings
from lahar.protocol.errors import LaharError, ModelError
from lahar.protocol.paths import read_cached, write_cached

_Check: TypeAlias = Callable[[Checkpoint], object]
_Header = TypeVar("_Header")

_MAX_FILES_SHOWN = 30
_MAX_REASON_LENGTH = 300
_HEADERS_AT_ONCE = 8


def fetch_folder(repo: str, check: _Check | None) -> Path:
    """Without a `check` for their headers, it leaves out the weights."""
    with _explained(repo):
        # The folder is named after its commit, and every other file must come from that one.
        folder = _folder_with_config(repo)
        weights = _weight_names(repo, folder) if check else []
        missing = [name for name in weights if not _cached(repo, name, folder.name)]
        headers = _folder_headers(repo, folder, weights) if missing else None
        if check and headers:
            check(headers)
        for name in tokenizer_files(_folder_files(repo, folder)):
            _fetch(repo, name, folder.name)
        if headers:
            headers.load_tokenizer()
        for name in missing:
            _fetch(repo, name, folder.name)
        return folder


def fetch_embedder(repo: str) -> Path | None:
    """None if it holds another kind of model. The weights come last, if their headers pass."""
    with _explained(repo):
        folder = _folder_with_config(repo)
        offered = _folder_files(repo, folder)
        for name in recipe_files(offered):
            _fetch(repo, name, folder.name)
        if not is_embedder(folder):
            return None
        for name in tokenizer_files(offered):
            _fetch(repo, name, folder.name)
        weights = _safetensors_names(repo, folder)
        if missing := [name for name in weights if not _cached(repo, name, folder.name)]:
            Embedder(repo, folder, read=lambda _: _stored_headers(repo, folder, weights)).outline()
        for name in missing:
            _fetch(repo, name, folder.name)
        return folder


def fetch_gguf(repo: str, quant: str, check: _Check | None) -> Path:
    """The file, or the first of its parts. Without a `check` for their headers, it leaves out the
    other parts, which have no vocabulary."""
    with _explained(repo):
        name, commit = _gguf_name(repo, quant)
        if check and not all(_cached(repo, part, commit) for part in part_names(name)):
            check(_gguf_headers(repo, name, commit))
        first = _fetch(repo, name, commit)
        commit = first.parents[name.count("/")].name
        for part in part_names(name)[1:] if check else []:
            _fetch(repo, part, commit)
        if is_variant(name, quant):
            # Offline, only this list shows that there is no plainer file.
            _files_of(repo, commit)
        return first


def folder_headers(repo: str) -> Checkpoint:
    with _explained(repo):
        folder = _folder_with_config(repo)
        if weights := _weight_names(repo, folder):
            return _folder_headers(repo, folder, weights)
        return assumed_checkpoint(folder / CONFIG)


def gguf_headers(repo: str, quant: str) -> Checkpoint:
    with _explained(repo):
        return _gguf_headers(repo, *_gguf_name(repo, quant))


def _folder_with_config(repo: str) -> Path:
    if not _cached(repo, CONFIG) and CONFIG not in huggingface_hub.list_repo_files(repo):
        raise ModelError(f"{repo} has no {CONFIG}; if it holds GGUF files, use {repo}:Q4_K_M")
    return _fetch(repo, CONFIG).parent


def _weight_names(repo: str, folder: Path) -> list[str]:
    """An unsupported config.json is refused first."""
    read_config(text_settings(Settings.from_json(folder / CONFIG)))
    return _safetensors_names(repo, folder)


def _safetensors_names(repo: str, folder: Path) -> list[str]:
    if WEIGHTS in (offered := _folder_files(repo, folder)):
        return [WEIGHTS]
    return shard_names(_fetch(repo, SHARD_INDEX, folder.name)) if SHARD_INDEX in offered else []


def _folder_headers(repo: str, folder: Path, names: Sequence[str]) -> Checkpoint:
    stored = _stored_headers(repo, folder, names)
    return open_folder(folder, lambda _: stored)


def _stored_headers(repo: str, folder: Path, names: Sequence[str]) -> Stored:
    shards = _read_headers(repo, names, folder.name, read_tensors)
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def _gguf_headers(repo: str, name: str, commit: str | None) -> Checkpoint:
    file = joined(_read_headers(repo, part_names(name), commit, read_gguf))
    checkpoint = gguf_checkpoint(Path(repo, name), file)
    check_supported(file.metadata)
    return checkpoint


def _read_headers(
    repo: str, names: Sequence[str], commit: str | None, read: Callable[[CheckpointFile], _Header]
) -> list[_Header]:
    cached = {name: _cached(repo, name, commit) for name in names}

    def header(name: str) -> _Header:
        if path := cached[name]:
            return read(LocalFile(Path(path), has_tensors=all(cached.values())))
        with _in_repository(repo, name):
            return read(HubFile(repo, name, commit))

    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        return list(pool.map(header, names))


def _gguf_name(repo: str, quant: str) -> tuple[str, str | None]:
    """A name in the repository, and the commit that it is cached for, if it is."""
    if main := _main_revision(lambda cached: cached.repo_id == repo):
        held = [file.file_path.relative_to(main.snapshot_path).as_posix() for file in main.files]
        name = meant_by(quant, held)
        if name and is_variant(name, quant):
            name = meant_by(quant, _files_of(repo, main.commit_hash))
        if name and name in held:
            return name, main.commit_hash
    offered = huggingface_hub.list_repo_files(repo)
    if not (name := meant_by(quant, offered)):
        listed = ", ".join(models_among(offered)[:_MAX_FILES_SHOWN]) or "none"
        raise ModelError(f"{repo} has no GGUF file for {quant}; its GGUF files: {listed}")
    return name, None


def main_snapshot(folder: Path) -> Path:
    """A repository's folder in a hub cache stands for the snapshot of its main branch."""
    folder = folder.resolve()
    main = _main_revision(lambda cached: cached.repo_path == folder, folder.parent)
    return main.snapshot_path if main else folder


def _main_revision(
    is_wanted: Callable[[CachedRepoInfo], bool], cache: Path | None = None
) -> CachedRevisionInfo | None:
    with contextlib.suppress(errors.CacheNotFound):
        for cached in huggingface_hub.scan_cache_dir(cache).repos:
            if cached.repo_type == "model" and is_wanted(cached):
                return cached.refs.get("main")
    return None


def _files_of(repo: str, commit: str) -> list[str]:
    """They never change, so the hub is asked only once."""
    entry = f"hub/{repo}/{commit}.json"
    with contextlib.suppress(ValueError, TypeError):
        return list(json.loads(read_cached(entry)))
    names = huggingface_hub.list_repo_files(repo, revision=commit)
    write_cached(entry, json.dumps(names).encode())
    return names


def _folder_files(repo: str, snapshot: Path) -> list[str]:
    try:
        return _files_of(repo, snapshot.name)
    except Exception:
        # Without the hub, weights that another program downloaded are still good.
        if any(snapshot.glob("*.safetensors")):
            return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        raise


def _cached(repo: str, name: str, commit: str | None = None) -> str | None:
    found = huggingface_hub.try_to_load_from_cache(repo, name, revision=commit)
    return found if isinstance(found, str) else None


def _fetch(repo: str, name: str, commit: str | None = None) -> Path:
    cached = _cached(repo, name, commit)
    with _in_repository(repo, name):
        return Path(cached or huggingface_hub.hf_hub_download(repo, name, revision=commit))


@contextlib.contextmanager
def _in_repository(repo: str, name: str) -> Iterator[None]:
    try:
        yield
    except errors.EntryNotFoundError as error:
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise
        raise ModelError(f"the repository {repo} lacks the file {name}") from None


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except LaharError:
        raise
    except Exception as error:  # The HTTP library, and so its errors, vary with the hub's version.
        raise ModelError(_explanation(repo, error)) from error


def _explanation(repo: str, error: BaseException) -> str:
    not_local = f"{repo} is not a local file or folder"
    match error:
        # A download reports most of the hub's refusals as a file that is missing from the cache.
        case errors.LocalEntryNotFoundError(__cause__=errors.HfHubHTTPError() as refusal):
            return _explanation(repo, refusal)
        case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
            return (
                f"{not_local}, is not wholly in the cache, and Hugging Face cannot be reached; "
                "check the spelling, the network and HF_HUB_OFFLINE"
            )
        case errors.GatedRepoError():
            return (
                f"{repo} is gated: ask for access at https://huggingface.co/{repo}, "
                f"then run `hf auth login` or set HF_TOKEN; {_answer(error)}"
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{not_local}, and Hugging Face has no such model; check the spelling, "
                "and set HF_TOKEN if it is private"
            )
        case errors.HfHubHTTPError():
            return f"cannot download {repo}: {_answer(error)}"
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"{not_local}, and downloading it failed: {reason}"


def _answer(error: errors.HfHubHTTPError) -> str:
    reason = " ".join((error.server_message or error.response.reason_phrase).split())
    return f"Hugging Face answered {error.response.status_code}: {reason[:_MAX_REASON_LENGTH]}"
