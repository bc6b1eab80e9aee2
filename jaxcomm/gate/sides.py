"""The two sides of an upgrade: interpreters that exist, or environments to build."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from jaxcomm.core.errors import UsageError
from jaxcomm.engine.environment import Interpreter
from jaxcomm.environments import requirements
from jaxcomm.environments.probe import probed
from jaxcomm.environments.uv import Uv


@dataclass(frozen=True)
class Side:
    name: str  # old or new
    given: str
    python: str | None = None  # None for a side that is to be built

    @property
    def is_one_requirement(self) -> bool:
        return not self.python and not requirements.is_a_list(self.given)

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


async def built(side: Side, builder: Uv, folder: Path, packages: Sequence[str]) -> Interpreter:
    """Builds a side's environment. A file of requirements is taken to list all that is needed."""
    borrows = side.is_one_requirement
    python = await builder.build(folder, [side.given, *packages, *["jax"] * borrows], borrows)
    return await probed(python, builder.cancelled)


async def existing(path: str, cancelled: Callable[[], object]) -> Interpreter:
    return await probed(Interpreter(path, changes={"PYTHONDONTWRITEBYTECODE": "1"}), cancelled)
