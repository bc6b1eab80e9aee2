"""Says in one line that memory, file descriptors or processes have run out."""

import contextlib
import errno
import os
import sys
import warnings

from jaxcomm.core.errors import UsageError

_NO_MEMORY = "out of memory; free some, or raise the limit (ulimit -v)"
_NO_PROCESSES = "cannot start another process or thread; raise the limit (ulimit -u)"
_SHORTAGES = {
    errno.EMFILE: "out of file descriptors; raise the limit on open files (ulimit -n)",
    errno.ENFILE: "the system is out of file descriptors (sysctl fs.file-max)",
    errno.ENOMEM: _NO_MEMORY,
    errno.EAGAIN: _NO_PROCESSES,
    errno.ENOSPC: "no space is left on a disk; see the temporary folder (TMPDIR)",
}
# The dynamic loader and Python's threads report these without an errno.
_IN_WORDS = {
    "too many open files": _SHORTAGES[errno.EMFILE],
    "failed to map segment": _NO_MEMORY,
    "cannot allocate memory": _NO_MEMORY,
    "can't start new thread": _NO_PROCESSES,
}


def tell(error: BaseException) -> bool:
    """Prints a message and returns True if a resource shortage caused the error."""
    if isinstance(error, UsageError) or not (shortage := _shortage(error)):
        return False
    # Half-built objects would print errors of their own as Python destroys them.
    sys.unraisablehook = lambda _: None
    warnings.simplefilter("ignore")
    if logging := sys.modules.get("logging"):
        logging.disable()
    with contextlib.suppress(OSError):
        os.write(2, f"jaxcomm: {shortage}\n".encode())
    return True


def _shortage(error: BaseException | None) -> str | None:
    """Searches the exception chain, since the clean-up after a shortage may itself raise."""
    while error:
        if isinstance(error, MemoryError):
            return _NO_MEMORY
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return _SHORTAGES[error.errno]
        for words, shortage in _IN_WORDS.items():
            if isinstance(error, (ImportError, RuntimeError)) and words in str(error).lower():
                return shortage
        error = error.__context__
    return None
