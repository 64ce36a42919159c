"""`lahar submit`."""

import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Annotated

import numpy as np
import trio
from typer import Argument, Option

from lahar.cli import options
from lahar.cli.graphs import imported
from lahar.cli.session import Room, Where, open_session
from lahar.models import Model
from lahar.protocol.client.arrays import input_arrays, sized_for, weight_bytes
from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.graph.text import printable
from lahar.protocol.paths import expanded
from lahar.protocol.values import Array
from lahar.scheduler.reports.timings import Timings
from lahar.scheduler.serving.inputs import GraphInterface

_PATH_MARKS = re.compile(r"\.\.(?=[/\\])|^/|(?<=^[A-Za-z]):|[\\\0]")


def submit(
    path: Annotated[Path, Argument(metavar="GRAPH", help="A saved graph, or an .onnx file.")],
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="NAME=F.npy", help="An input. Give one for each."),
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="MODEL", help="The model that holds the graph's stored weights.")
    ] = None,
    repeat: Annotated[
        int,
        Option(metavar="N", min=1, help="Run N steps. State carries over from each to the next."),
    ] = 1,
    context: options.Context = None,
    workers: options.Workers = None,
    connect: options.Connect = None,
    key_file: options.KeyFile = None,
    device: options.Device = None,
    allow_custom_kernels: options.AllowCustom = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write outputs.npz and the timing reports here.")
    ] = None,
    as_json: options.Json = False,
    sizes: options.Sizes = None,
) -> None:
    """Run a saved graph, and print the outputs of its last step."""
    if connect and allow_custom_kernels:
        raise LaharError(
            "with --connect, each worker's config decides; leave out --allow-custom-kernels"
        )
    where, timings = Where(connect, workers, device, key_file), Timings(out)
    graph = imported(path, sizes) or Graph.load(path)
    graph.validate()
    arrays = input_arrays(graph.buffers, _read_inputs(inputs or [], graph.buffers))
    (tokens, _), graph = GraphInterface(graph).measure(arrays), sized_for(graph, arrays)
    model = Model(weights) if weights else None
    weight_bytes(graph, model.weights if model else {})

    async def run_steps() -> dict[str, Array]:
        room = context or tokens * repeat
        async with (
            open_session(where, allow_custom_kernels=allow_custom_kernels) as session,
            session.loaded(graph, model, timings, Room(room), step_tokens=tokens) as program,
        ):
            for _ in range(repeat):
                outputs = await program.step(arrays)
                timings.result_read()
            return outputs

    outputs = trio.run(run_steps)
    if out:
        _save(out / "outputs.npz", outputs)
    if as_json:
        print(json.dumps({name: _plain(array) for name, array in outputs.items()}))
        return
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype} {list(array.shape)}")
        print(np.array2string(array, threshold=64, precision=5), flush=True)
    timings.print_summary()


def _read_inputs(pairs: list[str], names: Iterable[str]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for pair in pairs:
        # A name may hold "=", and so may a path.
        known = (name for name in names if pair.startswith(f"{name}="))
        name = max(known, key=len, default=pair.partition("=")[0])
        path = pair[len(name) + 1 :]
        if not (name and path):
            raise LaharError(f"--input takes NAME=FILE.npy, not {pair!r}")
        if name in arrays:
            raise LaharError(f"input {name!r} is given twice")
        try:
            # Mapping the file means that a header's claims cannot exhaust memory.
            arrays[name] = np.lib.format.open_memmap(expanded(path), mode="r")
        except (ValueError, EOFError, SyntaxError, TokenError):
            raise LaharError(
                f"{path} is not a whole .npy file of numbers; write it with numpy.save"
            ) from None
    return arrays


def _save(path: Path, outputs: Mapping[str, Array]) -> None:
    """`numpy.savez` takes names as keywords, and so refuses some."""
    taken = set(outputs)
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            # Unpacking the archive must write nowhere but in the chosen folder.
            if (plain := _PATH_MARKS.sub("_", name)) != name:
                while plain in taken:
                    plain += "_"
                taken.add(plain)
            with archive.open(f"{plain}.npy", "w") as member:
                np.lib.format.write_array(member, array)


def _plain(array: Array) -> object:
    """JSON has no NaN or infinity, so those become null."""
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
