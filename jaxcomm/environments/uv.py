"""Runs uv, which lists releases and builds environments."""

import glob
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxcomm.core.errors import UsageError
from jaxcomm.core.text import clip
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.tool import run_tool

QUICK_SECONDS = 120
INSTALL_SECONDS = 1200


class Unavailable(Exception):
    """Something cannot be installed."""


class Uv:
    """Runs uv. Without `python` it builds on this Python, or another that suits the packages."""

    def __init__(self, python: str | None, cancelled: Callable[[], object]) -> None:
        self.pythons, self.cancelled = [python] if python else _pythons(), cancelled
        found = shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))
        if found is None:
            raise UsageError("building an environment needs uv: pip install uv")
        self._program = os.path.abspath(found)

    async def build(self, folder: Path, wanted: Sequence[str]) -> Interpreter:
        """Replaces `folder` with an environment of `wanted`: requirements, or files of them."""
        files = [word for each in wanted if is_a_list(each) for word in ("-r", each)]
        named = [each for each in wanted if not is_a_list(each)]
        built, problems = interpreter_in(folder), []
        for base in self.pythons:
            shutil.rmtree(folder, ignore_errors=True)
            try:
                await self.run(QUICK_SECONDS, "venv", "--no-project", "--python", base, str(folder))
                install = ("pip", "install", "--python", built.path, "--only-binary", "jaxlib")
                await self.run(INSTALL_SECONDS, *install, *files, "--", *named)
            except Unavailable as error:
                problems.append(str(error))
                if self.cancelled():
                    break
            else:
                return built
        shutil.rmtree(folder, ignore_errors=True)
        raise Unavailable(problems[0])

    async def run(self, seconds: float, *arguments: str) -> str:
        quietly = ("--quiet", "--color", "never", "--no-python-downloads")
        status, text = await run_tool(
            [self._program, *quietly, *arguments], seconds, self.cancelled
        )
        if status is None:
            raise Unavailable("uv did not finish")
        if status:
            # An index's address may hold a password.
            raise Unavailable(clip(re.sub(r"//\S*@", "//", " ".join(text.split())), 400))
        return text


def is_a_list(wanted: str) -> bool:
    """Returns whether `wanted` is a requirements file rather than a package."""
    return os.path.isfile(wanted) and not wanted.endswith((".whl", ".tar.gz", ".zip"))


def interpreter_in(folder: Path) -> Interpreter:
    return Interpreter(str(folder / "bin" / "python"), str(folder))


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxcomm")


def make_cache(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    except OSError as error:
        raise UsageError(f"cannot keep environments in {str(folder)!r}: {error.strerror}") from None


def _pythons() -> list[str]:
    """Lists this Python first, then others for the releases that it is too old or too new for."""
    pyenv = glob.escape(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    others = []
    for minor in (12, 13, 14, 15, 11):
        in_pyenv = sorted(glob.glob(f"{pyenv}/versions/3.{minor}.*/bin/python"))
        others.append(in_pyenv[-1] if in_pyenv else shutil.which(f"python3.{minor}"))
    return [os.path.realpath(sys.executable), *filter(None, others)]
