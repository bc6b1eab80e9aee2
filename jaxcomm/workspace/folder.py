"""A working folder for one run, with the contents of the user's."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from jaxcomm.core.errors import UsageError
from jaxcomm.core.text import some
from jaxcomm.engine.environment import Interpreter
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
        self._root, self._view = scratch / "root", scratch / "view"
        self.copy = self._root / folder.relative_to("/")
        made = FolderCopy(folder, self.copy, self._view)
        made.make()
        self.large, self._targets = made.large, made.targets
        (scratch / "tmp").mkdir()
        if method == "mount":
            self._view.mkdir()
        else:
            self._view.symlink_to("/")
            self._link_the_surroundings()
        holders = {holder for path in made.linked for holder in (path, *path.parents)}
        originals = [folder, *(target for target in made.targets if target in holders)]
        plan = {"method": method, "folder": folder, "copy": self.copy, "view": self._view}
        text = json.dumps({**plan, "originals": originals, "exposed": [*made.exposed]}, default=str)
        (scratch / "plan.json").write_text(text)
        self.launcher = (*_GUARD, str(scratch / "plan.json"))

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

    def for_(self, python: Interpreter) -> Interpreter:
        """Returns the interpreter as it is to be started here."""
        changed = {name: self.inside(value) for name, value in python.environment().items()}
        # Landlock lets nothing new be made in a folder that holds the user's.
        if self.method == "landlock" and self.folder.is_relative_to(tempfile.gettempdir()):
            changed["TMPDIR"] = str(self.scratch / "tmp")
        return replace(python.changed(changed), launcher=self.launcher)

    def outside(self, text: str) -> str:
        """Turns the paths of the copy back into the user's."""
        for target, copy in self._targets.items() if str(self.scratch) in text else ():
            text = text.replace(str(copy), str(target))
        return text.replace(str(self._root), "").replace(str(self._view), "")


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
