"""A GGUF model in several files, as llama-gguf-split writes it."""

import re
from collections.abc import Sequence
from pathlib import Path

from lahar.models.files import LocalFile
from lahar.models.gguf_file import GgufFile, read_gguf, read_metadata
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError

SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """All the files of the model that the file called `name` belongs to."""
    if not (split := SPLIT_SUFFIX.search(name)):
        return [name]
    count = max(int(split["count"]), 1)
    return [SPLIT_SUFFIX.sub(f"-{n:05}-of-{count:05}", name) for n in range(1, count + 1)]


def read_whole(path: Path, *, has_tensors: bool = True) -> GgufFile:
    """The model that the file is, or is any part of."""

    def read(part: Path) -> GgufFile:
        return read_gguf(LocalFile(part, has_tensors=has_tensors))

    given = read(path)
    if (count := given.metadata.get("split.count", int, 1)) <= 1:
        return given
    return joined([given if other == path else read(other) for other in _part_paths(path, count)])


def joined(parts: Sequence[GgufFile]) -> GgufFile:
    """The first part's metadata and the tensors of all."""
    path, count = parts[0].metadata.origin, len(parts)
    for index, part in enumerate(parts if count > 1 else ()):
        if [part.metadata.values.get(f"split.{key}") for key in ("no", "count")] != [index, count]:
            raise ModelError(
                f"{part.metadata.origin} is not part {index + 1} of {count}, as its name says"
            )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    expected = parts[0].metadata.get("split.tensors.count", int, len(tensors))
    if not expected == len(tensors) == sum(len(part.tensors) for part in parts):
        raise ModelError(f"the parts of {path} do not belong together; download them again")
    return GgufFile(parts[0].metadata, tensors)


def read_first_metadata(path: Path) -> Settings:
    """Only the first part has the model's."""
    metadata = read_metadata(LocalFile(path))
    if not metadata.get("split.no", int, 0):
        return metadata
    return read_metadata(LocalFile(_part_paths(path, metadata.count("split.count"))[0]))


def _part_paths(path: Path, count: int) -> list[Path]:
    # One link is followed at a time: in a hub cache the last leads to a file named by its hash.
    while True:
        paths = [path.with_name(name) for name in part_names(path.name)]
        missing = [other for other in paths if not other.exists()]
        if len(paths) == count and not missing:
            return paths
        target = path.parent / path.readlink() if path.is_symlink() else None
        if target is None or not (len(paths) != count or SPLIT_SUFFIX.search(target.name)):
            break
        path = target
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} parts of a split GGUF; "
            f"their names must end like -00001-of-{count:05}.gguf"
        )
    raise ModelError(f"{path} is a split GGUF that lacks the shard {missing[0].name}; download it")
