"""Which JAX an interpreter has, and whether a run really imported that one."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from jaxcomm.core.report import Report
from jaxcomm.core.text import clip
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.tool import run_tool
from jaxcomm.environments import borrowing
from jaxcomm.environments.uv import QUICK_SECONDS, Unavailable

_MARK = "jaxcomm found:"
# The metadata of an editable package may be out of date, so it has no version here.
_PROBE = f"""
import sys
del sys.path[0]
import importlib.metadata as m, importlib.util as u, json, os
def describe(name):
    spec, own = u.find_spec(name), next(iter(m.distributions(name=name)), None)
    is_known = own and "editable" not in (own.read_text("direct_url.json") or "")
    origin = spec and spec.origin and os.path.realpath(os.path.dirname(spec.origin))
    return origin, own.version if is_known else None
found = dict((name, describe(name)) for name in ("jax", "jaxlib"))
plugin = any(u.find_spec("jax_cuda%d_plugin" % major) for major in (12, 13))
print("{_MARK}", json.dumps([sys.prefix, sys.version_info[:2], found, plugin]))
"""
_OLDEST_PYTHON = [3, 10]


async def probed(python: Interpreter, cancelled: Callable[[], object]) -> Interpreter:
    """Learns an interpreter's own JAX, and refuses it if the user's settings put another first."""

    async def ask(*flags: str) -> tuple[str, list[int], dict[str, list[str | None]], bool]:
        command = [python.path, "-B", *flags, "-c", _PROBE]
        status, text = await run_tool(command, QUICK_SECONDS, cancelled)
        if status != 0 or _MARK not in text:
            raise Unavailable(f"it does not run as a Python 3: {clip(' '.join(text.split()))}")
        prefix, version, found, plugin = json.loads(text.partition(_MARK)[2].splitlines()[0])
        return prefix, version, found, plugin

    (prefix, version, own, _), (_, _, as_run, plugin) = await ask("-E"), await ask()
    if version < _OLDEST_PYTHON:
        raise Unavailable("its Python is older than 3.10")
    if not as_run["jax"][0]:
        raise Unavailable("it has no JAX")
    for name, (place, _) in as_run.items():
        if place != own[name][0]:
            raise Unavailable(f"it would import {name} from {place}, which is on PYTHONPATH")
    versions = {name: version for name, (_, version) in own.items() if version}
    return replace(python, prefix=prefix, versions=versions, has_a_gpu_plugin=plugin)


def why_unfaithful(python: Interpreter, report: Report) -> str:
    """Says why a run tells nothing about this interpreter's JAX, if it does not."""
    for name, own in python.versions.items():
        if _release(imported := report.versions.get(name, own)) != _release(own):
            return f"{name} {imported} was imported in place of {own}; is it on the script's path?"
    errors = "\n".join(line for each in report.findings for line in (each.summary, *each.evidence))
    missing = re.findall(r"No module named '(\w+)", errors)
    for name in set(missing).intersection(borrowing.not_lent(Path(python.prefix))):
        return f"your {name} is built for another Python than this JAX needs; add it with --with"
    return ""


def _release(version: str) -> object:
    try:
        return Version(version).release
    except InvalidVersion:
        return version
