"""The `lahar` command. Results go to stdout; logs, progress and errors go to stderr."""

import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from lahar.cli import (
    bench,
    chat,
    cluster,
    graphs,
    inspection,
    plan,
    report,
    run,
    serve,
    services,
    submit,
    tokenize,
    worker,
)
from lahar.protocol.errors import LaharError
from lahar.protocol.graph.text import printable
from lahar.protocol.system import write_any_text

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(run.run, chat.chat, serve.serve, submit.submit, bench.bench),
    *(services.up, services.scheduler, worker.worker, plan.plan, cluster.keygen, cluster.drain),
    *(
        graphs.graph,
        graphs.analyze,
        report.report,
        tokenize.tokenize,
        inspection.devices,
        inspection.status,
    ),
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lahar {version('lahar')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run a language model or any compute graph across Vulkan GPUs, and see where the time went."""


def main() -> None:
    write_any_text()
    try:
        app(prog_name="lahar")
    except LaharError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(message: str) -> NoReturn:
    print(f"lahar: {printable(message)}", file=sys.stderr)
    sys.exit(2)
