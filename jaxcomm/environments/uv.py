"""Runs uv, which lists releases and builds environments."""

import contextlib
import glob
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxcomm.core.errors import UsageError
from jaxcomm.core.text import clip, some
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.scratch import scratch_folder
from jaxcomm.engine.tool import run_tool
from jaxcomm.environments import borrowing, requirements
from jaxcomm.environments.pip_settings import PipSettings
from jaxcomm.workspace.folder import workspace

QUICK_SECONDS = 120
INSTALL_SECONDS = 1200


class Unavailable(Exception):
    """Something cannot be installed."""


class Uv:
    """Runs uv. Without `python` it builds on this Python, or another that suits the packages."""

    def __init__(self, python: str | None, cancelled: Callable[[], object]) -> None:
        self.pythons, self.cancelled = [python] if python else _pythons(), cancelled
        found = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")
        if found is None:
            raise UsageError("building an environment needs uv: pip install uv")
        self._program = os.path.abspath(found)
        self._pip = PipSettings.read()

    async def build(self, folder: Path, wanted: Sequence[str], borrows: bool) -> Interpreter:
        """Replaces `folder` with an environment of `wanted`: requirements, or files of them."""
        problems = []
        for base in self.pythons:
            shutil.rmtree(folder, ignore_errors=True)
            try:
                await self.run(QUICK_SECONDS, "venv", "--no-project", "--python", base, str(folder))
                return await self.fill(folder, wanted, borrows)
            except Unavailable as error:
                problems.append(str(error))
                if self.cancelled():
                    break
        shutil.rmtree(folder, ignore_errors=True)
        raise Unavailable(problems[0])

    async def fill(self, folder: Path, wanted: Sequence[str], borrows: bool) -> Interpreter:
        """Installs what is wanted. If the environment `borrows`, the rest is the user's own."""
        await self._install(folder, wanted)
        if borrows:
            if misfits := borrowing.misfits(folder):
                pin = f"jax=={requirements.installed_in(folder)['jax']}"
                with contextlib.suppress(Unavailable):  # the user's code may not import them
                    await self._install(folder, [*wanted, pin, *misfits])
            borrowing.lend(folder)
        installed, python = requirements.installed_in(folder), requirements.python_of(folder)
        unmet = requirements.unmet(requirements.named_in(wanted), installed, python)
        if unmet := [*unmet, *requirements.not_from_their_urls(wanted, folder)]:
            raise Unavailable(f"uv installed {some(unmet)}; do uv's settings override it?")
        return interpreter_in(folder)

    async def _install(self, folder: Path, wanted: Sequence[str]) -> None:
        """Installs from a copy of the working folder, as building a project writes into it."""
        python = interpreter_in(folder).path
        install = ["pip", "install", "--python", python, "--only-binary", "jaxlib", "--no-editable"]
        with workspace("none") as space, self.indexes(wanted) as indexes:
            public = [str(x) for x in requirements.named_in(wanted) if borrowing.is_public(x.name)]
            if public and self._pip.has_extra_indexes and not self._pip.has_no_order:
                # An extra index may hold only some releases of a public package, such as NumPy.
                with contextlib.suppress(Unavailable):
                    anywhere = (
                        "--index-strategy",
                        "unsafe-first-match",
                        "-r",
                        indexes,
                        "--",
                        *public,
                    )
                    await self.run(INSTALL_SECONDS, *install, *anywhere, folder=space.copy)
            files = [x for each in wanted if requirements.is_a_list(each) for x in ("-r", each)]
            named = [each for each in wanted if not requirements.is_a_list(each)]
            # The indexes that the user's own files name come first.
            words = list(map(space.inside, [*files, "-r", indexes, "--", *named]))
            if self._pip.has_no_order:
                install += ["--constraint", str(pins := space.scratch / "pins.txt")]
                pins.write_text(borrowing.pins_for(wanted, only_named=False))
                with contextlib.suppress(Unavailable):  # what is asked for may need newer ones
                    await self.run(INSTALL_SECONDS, *install, *words, folder=space.copy)
                    return
                pins.write_text(borrowing.pins_for(wanted, only_named=True))
            await self.run(INSTALL_SECONDS, *install, *words, folder=space.copy)

    @contextlib.contextmanager
    def indexes(self, wanted: Sequence[str] = ()) -> Iterator[str]:
        """Writes pip's indexes as a requirements file, which keeps passwords out of `ps`."""
        with scratch_folder(tempfile.gettempdir()) as scratch:
            path = scratch / "indexes.txt"
            path.write_text(self._pip.as_requirements(not requirements.names_an_index(wanted)))
            yield str(path)

    async def run(self, seconds: float, *arguments: str, folder: Path | None = None) -> str:
        quietly = ("--quiet", "--color", "never", "--no-python-downloads")
        command, settings = [self._program, *quietly, *arguments], self._pip.environment()
        status, text = await run_tool(command, seconds, self.cancelled, cwd=folder, env=settings)
        if status is None:
            raise Unavailable("uv did not finish")
        if status:
            # An index's address may hold a password.
            raise Unavailable(clip(re.sub(r"//\S*@", "//", " ".join(text.split())), 400))
        return text


def interpreter_in(folder: Path) -> Interpreter:
    return Interpreter(str(folder / "bin" / "python"), str(folder))


def default_cache() -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxcomm"
    ).absolute()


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
