"""Loads a case file."""

import linecache
import os
import sys
import types
from pathlib import Path

from jaxcomm.core.errors import UsageError
from jaxcomm.verification.programs.traced import Request

_REQUIRED = ("fn", "make_args", "MESH", "IN_SPECS", "OUT_SPECS")
_MODULE = "jaxcomm_case"


def load(path: str, source: str | None = None) -> Request:
    """Runs the file, or `source` under that name. Its neighbours can be imported."""
    if source is None:
        sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    else:
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    text = Path(path).read_bytes() if source is None else source
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    if missing := [name for name in _REQUIRED if not hasattr(module, name)]:
        raise UsageError(f"it does not define {', '.join(missing)}")
    args = module.make_args()
    if not isinstance(args, (tuple, list)):
        raise UsageError(f"make_args must return a tuple of arguments, not a {type(args).__name__}")
    expected = getattr(module, "expected", None)
    return Request(module.fn, tuple(args), module.MESH, module.IN_SPECS, module.OUT_SPECS, expected)
