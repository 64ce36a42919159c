"""Downloads from Hugging Face. A file in its cache is used without asking the network."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import CachedRepoInfo, CachedRevisionInfo, errors

from lahar.models.folder_checkpoint import CONFIG
from lahar.models.folder_config import read_config, text_settings
from lahar.models.folder_tokenizer import tokenizer_files
from lahar.models.gguf_splits import SPLIT_SUFFIX, part_names
from lahar.models.safetensors_file import SHARD_INDEX, WEIGHTS, shard_names
from lahar.models.settings import Settings
from lahar.protocol.errors import LaharError, ModelError
from lahar.protocol.paths import read_cached, write_cached

_MAX_FILES_SHOWN = 30


def fetch_folder(repo: str, *, with_weights: bool) -> Path:
    with _explained(repo):
        if not _cached(repo, CONFIG) and CONFIG not in huggingface_hub.list_repo_files(repo):
            raise ModelError(f"{repo} has no {CONFIG}; if it holds GGUF files, use {repo}:Q4_K_M")
        folder = _fetch(repo, CONFIG).parent
        if with_weights:
            # Refuses before they are downloaded.
            read_config(text_settings(Settings.from_json(folder / CONFIG)))
        # The folder is named after its commit, and every other file must come from that one.
        commit = folder.name
        offered = _files_of(repo, folder)
        wanted = tokenizer_files(offered)
        if with_weights and WEIGHTS in offered:
            wanted.append(WEIGHTS)
        elif with_weights and SHARD_INDEX in offered:
            wanted += shard_names(_fetch(repo, SHARD_INDEX, commit))
        for name in wanted:
            _fetch(repo, name, commit)
        return folder


def fetch_gguf(repo: str, quant: str, *, with_weights: bool) -> Path:
    """The file, or the first of its parts, which is the only one with the vocabulary."""
    with _explained(repo):
        name, commit = _cached_gguf(repo, quant) or (_offered_gguf(repo, quant), None)
        first = _fetch(repo, name, commit)
        commit = first.parents[name.count("/")].name
        for part in part_names(name)[1:] if with_weights else []:
            _fetch(repo, part, commit)
        return first


def _cached_gguf(repo: str, quant: str) -> tuple[str, str] | None:
    """A name in the repository, and the commit that it is cached for."""
    if not (main := _main_revision(lambda cached: cached.repo_id == repo)):
        return None
    held = (file.file_path.relative_to(main.snapshot_path).as_posix() for file in main.files)
    return next(((name, main.commit_hash) for name in _matching(held, quant)), None)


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


def _offered_gguf(repo: str, quant: str) -> str:
    files = [name for name in huggingface_hub.list_repo_files(repo) if name.endswith(".gguf")]
    if not (names := _matching(files, quant)):
        firsts = [name for name in files if name == part_names(name)[0]]
        listed = ", ".join(firsts[:_MAX_FILES_SHOWN]) or "none"
        raise ModelError(f"{repo} has no GGUF file for {quant}; its GGUF files: {listed}")
    return names[0]


def _matching(names: Iterable[str], quant: str) -> list[str]:
    """The files or first parts whose name ends in `quant`, plainest first. An mmproj file is not
    the model."""
    pattern = re.compile(
        rf"(?!.*mmproj)(.*[-._])?{re.escape(quant)}(-00001-of-\d{{5}})?\.gguf", re.IGNORECASE
    )
    found = (name for name in names if pattern.fullmatch(Path(name).name))
    return sorted(found, key=lambda name: (len(SPLIT_SUFFIX.sub("", Path(name).name)), len(name)))


def _files_of(repo: str, snapshot: Path) -> list[str]:
    """The files in the snapshot's commit. They never change, so the hub is asked only once."""
    entry = f"hub/{repo}/{snapshot.name}.json"
    with contextlib.suppress(ValueError, TypeError):
        return list(json.loads(read_cached(entry)))
    try:
        names = huggingface_hub.list_repo_files(repo, revision=snapshot.name)
    except Exception:
        # Without the hub, weights that another program downloaded are still good.
        if any(snapshot.glob("*.safetensors")):
            return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        raise
    write_cached(entry, json.dumps(names).encode())
    return names


def _cached(repo: str, name: str, commit: str | None = None) -> str | None:
    found = huggingface_hub.try_to_load_from_cache(repo, name, revision=commit)
    return found if isinstance(found, str) else None


def _fetch(repo: str, name: str, commit: str | None = None) -> Path:
    cached = _cached(repo, name, commit)
    try:
        return Path(cached or huggingface_hub.hf_hub_download(repo, name, revision=commit))
    except errors.EntryNotFoundError as error:
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise
        raise ModelError(f"the repository {repo} lacks the file {name}") from None


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    not_local = f"{repo} is not a local file or folder"
    try:
        yield
    except LaharError:
        raise
    except errors.GatedRepoError:
        raise ModelError(
            f"{repo} is gated: ask for access at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{not_local}, and Hugging Face has no such model; check the spelling, "
            "and set HF_TOKEN if it is private"
        ) from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        raise ModelError(
            f"{not_local}, is not wholly in the cache, and Hugging Face cannot be reached; "
            "check the spelling, the network and HF_HUB_OFFLINE"
        ) from None
    except Exception as error:  # The HTTP library, and so its errors, vary with the hub's version.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"{not_local}, and downloading it failed: {reason}") from error
