"""Tells whose fault an exception is: the user's, jaxcomm's own, or JAX's."""

import contextlib
import os
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# XLA's errors come from native code, so their innermost frame is ours too. They have other types.
_MISSING_NAMES = (AttributeError, ImportError, NameError, KeyError)
_OTHER_SLIPS = (TypeError, IndexError, AssertionError)
_WRONG_LENGTH = re.compile(r"zip\(\) argument|(too many|not enough) values to unpack")
_LOOKS_UP_NAMES = re.compile(r"<frozen importlib|/importlib/|/jax/_src/deprecations\.py")


class UsageError(ValueError):
    """The input is bad. The message is one line that names the cause."""


def is_own_failure(error: BaseException) -> bool:
    """Tells whether jaxcomm's code has raised it, as when JAX has renamed what that code uses."""
    frames = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    *_, last = None, *(code for code in frames if not _LOOKS_UP_NAMES.search(code.co_filename))
    if not last or not last.co_filename.startswith(_PACKAGE) or last is call_users.__code__:
        return False
    if isinstance(error, _OTHER_SLIPS):  # with its frames removed, one of JAX's looks like ours
        return "removed its internal frames" not in "".join(traceback.format_exception(error))
    return isinstance(error, _MISSING_NAMES) or bool(_WRONG_LENGTH.match(str(error)))


def call_users(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a user's function, so that a signature mismatch is not taken for a jaxcomm bug."""
    return function(*args, **kwargs)


@contextlib.contextmanager
def optional(on_error: Callable[[Exception], object] = lambda error: None) -> Iterator[None]:
    """Catches errors from JAX or the user's code in an optional step. jaxcomm's own propagate."""
    try:
        yield
    except Exception as error:
        if is_own_failure(error):
            raise
        on_error(error)
