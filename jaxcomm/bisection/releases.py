"""Lists JAX's releases and builds an environment for each, with uv and apart from the user's."""

import asyncio
import fcntl
import glob
import hashlib
import os
import re
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.version import Version

from jaxcomm.core.errors import UsageError
from jaxcomm.core.text import clip
from jaxcomm.engine.tool import run_tool

_LIST_SECONDS = 120
_INSTALL_SECONDS = 1200
_MOST_RELEASES = 500
# So that no release is left out of the list for needing a newer Python.
_ANY_PYTHON = "3.99"


class Unavailable(Exception):
    """A release cannot be installed."""


class Releases:
    """The releases of JAX, and a cached environment for each that is tried."""

    def __init__(
        self,
        cache: Path,
        python: str | None,
        extras: Sequence[str],
        cancelled: Callable[[], object],
    ) -> None:
        self._cache, self._extras, self._cancelled = cache, extras, cancelled
        self._pythons = [python] if python else _pythons()
        uv = shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))
        if uv is None:
            raise UsageError("bisect needs uv: pip install uv")
        self._uv = os.path.abspath(uv)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            (cache / "lock").touch()
        except OSError as error:
            raise UsageError(
                f"cannot keep environments in {str(cache)!r}: {error.strerror}"
            ) from None

    async def between(self, low: Version, high: Version) -> list[Version]:
        """In order, with both ends. uv cannot list them, so it is asked for each next one."""
        found = [low]
        while found[-1] < high and len(found) < _MOST_RELEASES:
            wanted = self._cache / f"wanted-{os.getpid()}.txt"
            wanted.write_text(f"jax>{found[-1]},<={high}\n")
            try:
                text = await self._run(
                    _LIST_SECONDS,
                    *("pip", "compile", str(wanted), "--no-deps", "--resolution", "lowest"),
                    *("--no-header", "--python", sys.executable, "--python-version", _ANY_PYTHON),
                )
            except Unavailable as error:
                if "No solution found" not in str(error):
                    raise UsageError(f"cannot list the releases of JAX: {error}") from None
                text = ""  # `high` is withdrawn or unknown, which its installation will show
            finally:
                wanted.unlink()
            pin = re.search(r"^jax==(\S+)", text, re.M)
            found.append(Version(pin[1]) if pin else high)
        return found

    async def python_with(self, version: Version) -> str:
        """The interpreter of an environment that holds this release."""
        problems: list[str] = []
        for python in self._pythons:
            key = hashlib.sha256(repr((python, self._extras)).encode()).hexdigest()[:8]
            try:
                return await self._build(self._cache / f"jax-{version}-{key}", python, version)
            except Unavailable as error:
                problems.append(str(error))
                if "Python" not in problems[0] or self._cancelled():
                    break
        raise Unavailable(problems[0])

    async def _build(self, folder: Path, base: str, version: Version) -> str:
        python, ready = str(folder / "bin" / "python"), folder / "ready"
        if ready.exists() and os.path.exists(python):
            return python
        with open(self._cache / "lock") as lock:
            await self._acquire(lock.fileno())
            if ready.exists() and os.path.exists(python):
                return python
            shutil.rmtree(folder, ignore_errors=True)
            try:
                await self._run(
                    _LIST_SECONDS, "venv", "--no-project", "--python", base, str(folder)
                )
                install = ("pip", "install", "--python", python, "--only-binary", "jaxlib")
                await self._run(
                    _INSTALL_SECONDS, *install, "--", f"jax[cpu]=={version}", *self._extras
                )
            except Unavailable:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            ready.touch()
        return python

    async def _acquire(self, lock: int) -> None:
        give_up = time.monotonic() + _INSTALL_SECONDS
        while time.monotonic() < give_up and not self._cancelled():
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(0.1)
        raise Unavailable(f"another bisect is installing into {self._cache}")

    async def _run(self, seconds: float, *arguments: str) -> str:
        command = [self._uv, "--quiet", "--color", "never", "--no-python-downloads", *arguments]
        status, text = await run_tool(command, seconds, self._cancelled)
        if status is None:
            raise Unavailable("uv did not finish")
        if status:
            # An index's address may hold a password.
            raise Unavailable(clip(re.sub(r"//\S*@", "//", " ".join(text.split())), 400))
        return text


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxcomm")


def _pythons() -> list[str]:
    """This one; then others, for the releases that it is too old or too new for."""
    pyenv = glob.escape(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    others = []
    for minor in (12, 13, 14, 15, 11):
        in_pyenv = sorted(glob.glob(f"{pyenv}/versions/3.{minor}.*/bin/python"))
        others.append(in_pyenv[-1] if in_pyenv else shutil.which(f"python3.{minor}"))
    return [os.path.realpath(sys.executable), *filter(None, others)]
