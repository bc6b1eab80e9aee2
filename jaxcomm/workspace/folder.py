"""A working folder for one run, with the contents of the user's."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from jaxcomm.core.errors import UsageError
from jaxcomm.core.text import some
from jaxcomm.engine.scratch import scratch_folder
from jaxcomm.workspace.copying import FolderCopy

Method = Literal["mount", "landlock", "none"]
_GUARD = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]
_TRIAL_SECONDS = 30


class Workspace:
    """A copy of a folder, and the means to run a command there.

    With the method "mount" the command finds the copy at the folder's own path. With the others
    the copy has a path of its own, among links to what surrounds the folder.
    """

    def __init__(self, folder: Path, scratch: Path, method: Method) -> None:
        self.folder, self.scratch, self.method = folder, scratch, method
        self._root, originals, through = (scratch / x for x in ("root", "originals", "through"))
        self.copy = self._root / folder.relative_to("/")
        made = FolderCopy(folder, self.copy, through)
        made.make()
        self.large = made.large
        self._originals = {str(through / str(n)): str(made.originals[n]) for n in made.needed}
        for each in (originals, through, scratch / "tmp"):
            each.mkdir()
        for number in made.needed:
            original, link = made.originals[number], through / str(number)
            (originals / link.name).symlink_to(original)
            if method != "mount":
                link.symlink_to(original)
            else:
                link.mkdir() if original.is_dir() else link.touch()
        if method != "mount":
            self._link_the_surroundings()
        self.launcher = (*_GUARD, method, str(self.copy), str(originals))

    def _link_the_surroundings(self) -> None:
        for parent in self.folder.parents:
            for name in os.listdir(parent) if os.access(parent, os.R_OK) else ():
                with contextlib.suppress(FileExistsError):
                    (self._root / parent.relative_to("/") / name).symlink_to(parent / name)

    def inside(self, text: str) -> str:
        """Makes the absolute paths in a word or a setting lead to the copy."""
        if self.method == "mount":
            return text
        names = {str(self.folder), os.environ.get("PWD", "")}
        own = "|".join(re.escape(x) for x in names if x and Path(x).resolve() == self.folder)
        return re.sub(rf"(?<![\w./-])(?:{own})(?![\w.-])", lambda _: str(self.copy), text)

    def environment(self, user: Mapping[str, str]) -> dict[str, str]:
        changed = {name: self.inside(value) for name, value in user.items()}
        # Landlock lets nothing new be made in a folder that holds the user's.
        if self.method == "landlock" and self.folder.is_relative_to(tempfile.gettempdir()):
            changed["TMPDIR"] = str(self.scratch / "tmp")
        return changed

    def outside(self, text: str) -> str:
        """Turns the paths of the copy back into the user's."""
        if str(self.scratch) in text:
            for link, original in sorted(self._originals.items(), reverse=True):
                text = text.replace(link, original)
        return text.replace(str(self._root), "")


@contextlib.contextmanager
def workspace(method: Method | None = None) -> Iterator[Workspace]:
    """Copies the current folder. By default it is guarded by the best method that works here."""
    folder = Path.cwd()
    with scratch_folder(_temporary_beside(folder)) as scratch:
        try:
            made = Workspace(folder, scratch, method or best_method())
        except OSError as error:
            raise UsageError(f"cannot copy {folder} to {scratch.parent}: {error}") from None
        if made.large and not method and made.method == "none":
            raise UsageError(
                f"{some(map(str, made.large))} in {folder} is too large to copy, and this system "
                "has neither mount namespaces nor Landlock to guard it: start in another folder"
            )
        yield made


def notice() -> str:
    """Says what the copy does not protect."""
    absolute = "Absolute paths" if best_method() == "none" else "Paths outside it"
    return (
        f"each run gets its own copy of {Path.cwd()}, with what is large linked read-only. "
        f"{absolute}, and remote stores, are still your code's own"
    )


@functools.cache
def best_method() -> Method:
    return "mount" if works("mount") else "landlock" if works("landlock") else "none"


def works(method: Method) -> bool:
    """Tries a guard on an empty folder, as containers and some distributions forbid mounts."""
    with scratch_folder(tempfile.gettempdir()) as scratch:
        (scratch / "empty").mkdir()
        trial = [*Workspace(scratch / "empty", scratch, method).launcher, "/bin/sh", "-c", ":"]
        with contextlib.suppress(subprocess.SubprocessError):
            subprocess.run(trial, capture_output=True, timeout=_TRIAL_SECONDS, check=True)
            return True
    return False


def _temporary_beside(folder: Path) -> str:
    for candidate in map(os.path.realpath, (tempfile.gettempdir(), "/var/tmp", "/tmp")):
        if not Path(candidate).is_relative_to(folder) and os.access(candidate, os.W_OK):
            return candidate
    raise UsageError(f"cannot copy {folder}, which holds every temporary folder: start in another")
