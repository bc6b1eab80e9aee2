"""Tells whose fault an exception is: the user's, jaxcomm's own, or JAX's."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# XLA's errors come from native code, so their innermost frame is ours too. They have other types.
_MISSING_NAMES = (AttributeError, ImportError, NameError, KeyError)
_OTHER_SLIPS = (TypeError, IndexError, AssertionError)


class UsageError(ValueError):
    """The input is bad. The message is one line that names the cause."""


def is_own_failure(error: BaseException) -> bool:
    """Tells whether jaxcomm's own code failed, as when JAX has renamed something that it uses."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not frames[-1].co_filename.startswith(_PACKAGE):
        return False
    if frames[-1] is call_users.__code__ or not isinstance(error, _MISSING_NAMES + _OTHER_SLIPS):
        return False
    may_be_jaxs = "JAX has removed its internal frames" in "".join(
        traceback.format_exception(error)
    )
    return isinstance(error, _MISSING_NAMES) or not may_be_jaxs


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
