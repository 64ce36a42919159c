"""The entry point of the `lahar` command."""

import signal
import sys


def main() -> None:
    try:
        from lahar.cli import main as run_command
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    run_command()


if __name__ == "__main__":
    main()
