"""The two sides of an upgrade: interpreters that exist, or environments to build."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from jaxcomm.core.errors import UsageError
from jaxcomm.core.text import clip
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.tool import run_tool
from jaxcomm.environments import uv
from jaxcomm.environments.imports import packages_used_by
from jaxcomm.environments.uv import Unavailable, Uv

_MARK = "jaxcomm found:"
_PROBE = (
    "import importlib.util as u, json, sys; "
    f"print('{_MARK}', json.dumps([sys.prefix, sys.version_info[:2], bool(u.find_spec('jax'))]))"
)
_OLDEST_PYTHON = [3, 10]


@dataclass(frozen=True)
class Side:
    name: str  # old or new
    given: str
    python: str | None = None  # None for a side that is to be built

    @property
    def is_one_requirement(self) -> bool:
        return not self.python and not uv.is_a_list(self.given)

    def __str__(self) -> str:
        return f"--{self.name} {self.given}"


def side_of(name: str, given: str) -> Side:
    """Parses --old or --new. Symlinks stay unresolved, or a venv would not find its packages."""
    if not given.endswith((".txt", ".in")):
        program = shutil.which(os.path.join(given, "bin", "python")) if given else None
        program = program or (shutil.which(given) if "python" in given or os.sep in given else None)
        if program:
            return Side(name, given, os.path.abspath(program))
    if not (os.path.isfile(given) or _is_a_requirement(given)):
        raise UsageError(
            f"--{name} {given!r} is no Python interpreter, requirements file, "
            "or requirement such as jax==0.10.2"
        )
    return Side(name, given)


def _is_a_requirement(given: str) -> bool:
    """A mistake such as 0.10.2 or old.txt must not fetch a stranger's package of that name."""
    try:
        wanted = Requirement(given)
    except InvalidRequirement:
        return False
    return bool(wanted.specifier or wanted.url) or wanted.name == "jax"


async def built(
    side: Side, builder: Uv, folder: Path, packages: Sequence[str], words: Sequence[str]
) -> Interpreter:
    """Builds a side's environment. `words` are the user's case files or command."""
    imported = ["jax", *packages_used_by(words)] if side.is_one_requirement else []
    return await builder.build(folder, [side.given, *packages, *imported])


async def existing(python: str, cancelled: Callable[[], object]) -> Interpreter:
    status, text = await run_tool([python, "-B", "-c", _PROBE], uv.QUICK_SECONDS, cancelled)
    if status != 0 or _MARK not in text:
        raise Unavailable(f"it does not run as a Python 3: {clip(' '.join(text.split()))}")
    prefix, version, has_jax = json.loads(text.partition(_MARK)[2].splitlines()[0])
    if version < _OLDEST_PYTHON:
        raise Unavailable("its Python is older than 3.10")
    if not has_jax:
        raise Unavailable("it has no JAX")
    return Interpreter(python, prefix, {"PYTHONDONTWRITEBYTECODE": "1"})
