"""The entry point of the `lahar` command."""

import gc
import signal
import sys

from lahar.worker import standby


def _will_start_workers(arguments: list[str]) -> bool:
    """A guess, from before the parser is loaded. A wrong one costs only time."""
    flags = {argument.partition("=")[0] for argument in arguments}
    starts = arguments[:1] in (["run"], ["chat"], ["serve"], ["bench"], ["submit"], ["up"])
    return starts and flags.isdisjoint({"--connect", "--ray", "--help", "-h"})


def main() -> None:
    # What imports make lasts as long as the process, so searching it for garbage only delays.
    gc.disable()
    try:
        if _will_start_workers(sys.argv[1:]):
            standby.start_one_early()
        from lahar.cli import main as run_command
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    gc.freeze()
    gc.enable()
    run_command()


if __name__ == "__main__":
    main()
