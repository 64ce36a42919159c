"""The entry point of the `lahar` command."""

import gc
import signal
import sys


def main() -> None:
    # What imports make lasts as long as the process, so searching it for garbage only delays.
    gc.disable()
    try:
        from lahar.cli import main as run_command
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    gc.freeze()
    gc.enable()
    run_command()


if __name__ == "__main__":
    main()
