"""Lists JAX's releases and uses uv to build an environment for each, separate from the user's."""

import asyncio
import fcntl
import hashlib
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from jaxcomm.core.errors import UsageError
from jaxcomm.engine.environment import Interpreter
from jaxcomm.environments import requirements, uv
from jaxcomm.environments.plugin import with_gpu_compiler
from jaxcomm.environments.probe import probed
from jaxcomm.environments.uv import Unavailable, Uv

_MOST_RELEASES = 500
# So that no release is left out of the list for needing a newer Python.
_ANY_PYTHON = "3.99"
_ALL_INDEXES = "unsafe-best-match"


class Releases:
    """The releases of JAX, and a cached environment for each that is tried."""

    def __init__(
        self, cache: Path, builder: Uv, extras: Sequence[str], for_a_target: bool = False
    ) -> None:
        self._for_a_target = for_a_target
        self._cache, self._uv, self._extras = cache, builder, extras
        uv.make_cache(cache)

    async def between(self, low: Version, high: Version) -> list[Version]:
        """Lists the releases from `low` to `high` inclusive, asking uv for one at a time."""
        found = [low]
        while found[-1] < high and len(found) < _MOST_RELEASES:
            try:
                with self._uv.indexes() as wanted, open(wanted, "a") as file:
                    print(f"jax>{found[-1]},<={high}", file=file, flush=True)
                    text = await self._uv.run(
                        uv.QUICK_SECONDS,
                        *("pip", "compile", wanted, "--no-deps", "--resolution", "lowest"),
                        *("--no-header", "--python", sys.executable),
                        *("--python-version", _ANY_PYTHON, "--index-strategy", _ALL_INDEXES),
                    )
            except Unavailable as error:
                if "No solution found" not in str(error):
                    raise UsageError(f"cannot list the releases of JAX: {error}") from None
                text = ""  # `high` is withdrawn or unknown, which its installation will show
            pin = re.search(r"^jax==(\S+)", text, re.M)
            found.append(Version(pin[1]) if pin else high)
        return found

    async def python_with(self, version: Version) -> Interpreter:
        """Returns the interpreter of this release's environment, building that if needed."""
        wanted = [f"jax[cpu]=={version}", *self._extras]
        asked = (self._uv.pythons[0], sys.prefix, list(requirements.lines_of(self._extras)))
        folder = (
            self._cache / f"jax-{version}-{hashlib.sha256(repr(asked).encode()).hexdigest()[:8]}"
        )
        with open(self._cache / "lock") as lock:
            await self._acquire(lock.fileno())
            # The user's own packages and project may have changed since the last bisection.
            prepare = self._uv.fill if _is_ready(folder) else self._uv.build
            python = await prepare(folder, wanted, borrows=True)
            (folder / "ready").touch()
            python = await probed(python, self._uv.cancelled)
            if self._for_a_target:
                return await with_gpu_compiler(python, self._uv, folder / "gpu")
        return python

    async def _acquire(self, lock: int) -> None:
        give_up = time.monotonic() + uv.INSTALL_SECONDS
        while time.monotonic() < give_up and not self._uv.cancelled():
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(0.1)
        raise Unavailable(f"another bisect is installing into {self._cache}")


def _is_ready(folder: Path) -> bool:
    return (folder / "ready").exists() and os.path.exists(uv.interpreter_in(folder).path)
