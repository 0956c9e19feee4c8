"""Errors that the commands show without a traceback."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral


class InputError(ValueError):
    """An argument or a file is invalid. The message names the cause, and the commands print it and exit with 2."""


def check_positive_integer(value: object, name: str) -> None:
    """Raise InputError unless `value` is an integer of at least 1. A boolean is not an integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be an integer >= 1, got {value!r}.")


def escape_control_characters(text: object) -> str:
    """Escape the control characters in `text`, so that a terminal does not interpret them."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def _prepare_streams() -> None:
    """Make output succeed even if a stream is closed or its encoding lacks a character."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _flush_stdout() -> None:
    """Flush or discard pending output, which Python would otherwise retry at exit and report as an error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn expected errors into a one-line message and an exit status."""
    _prepare_streams()
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        sys.exit(141)
    except (InputError, OSError, MemoryError) as error:
        print(f"Error: {escape_control_characters(error) or 'Out of memory.'}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        sys.exit(130)
    finally:
        _flush_stdout()
