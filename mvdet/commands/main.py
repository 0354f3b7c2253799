"""The `mvdet` command."""

import sys
from collections.abc import Sequence

from mvdet import __version__
from mvdet.commands.table import COMMANDS, overview, usage
from mvdet.commands.termination import EXIT_TERMINATED, Terminated, raise_on_sigterm
from mvdet.errors import MvdetError
from mvdet.messages import show_messages

UNEXPECTED = 70
"""The exit status of a fault in mvdet or a plugin, rather than in the input."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "help"):
        print(overview())
        return 0
    if name == "--version":
        print(__version__)
        return 0
    try:
        if name not in COMMANDS:
            raise MvdetError(f"unknown command {name!r}: use {', '.join(COMMANDS)}")
        if {"-h", "--help"} & set(rest):
            print(usage(name))
            return 0
        with raise_on_sigterm():
            from mvdet.commands.launch import launch

            show_messages()
            return launch(name, [argument for argument in rest if argument != "--traceback"])
    except Exception as error:
        if "--traceback" in rest:
            raise
        line, status = _explained(error)
        print(f"mvdet: {line}", file=sys.stderr)
        return status
    except KeyboardInterrupt:
        return 130
    except Terminated:
        return EXIT_TERMINATED


def _explained(error: Exception) -> tuple[str, int]:
    """One line, and the exit status."""
    if isinstance(error, MvdetError | OSError):
        return str(error), 1
    cause = str(error).partition("\n")[0]
    # torch raises a plain RuntimeError when the CPU's memory runs out.
    if isinstance(error, MemoryError) or "out of memory" in cause or "can't allocate memory" in cause:
        return "out of memory; use smaller pictures, meshes or batches, or a larger machine", 1
    return f"unexpected {type(error).__name__} ({cause}); --traceback shows where it arose", UNEXPECTED
