"""Copies a folder within a budget: what is small is copied, and what is large is linked."""

import contextlib
import heapq
import itertools
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from jaxcomm.engine import scratch

MOST_ENTRIES = 10_000
MOST_BYTES = 512 << 20
LARGEST_FILE = 128 << 20
_MOST_TARGETS = 64  # of the symlinks in a folder that is linked
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


class _Entry(NamedTuple):
    shown: Path  # below the folder
    source: Path
    copy: Path


class FolderCopy:
    """A copy of `folder`. Its links lead through `view`, which is to show the whole file system.

    The target of a symlink that leaves the folder, as to a run's checkpoints, is copied too.
    """

    def __init__(self, folder: Path, copy: Path, view: Path) -> None:
        self._folder, self._copy, self._view = folder, copy, view
        self.targets: dict[Path, Path] = {}  # outside the folder, each with its copy
        self.linked: set[Path] = set()
        self.large: list[Path] = []
        self.exposed: set[Path] = set()  # where the symlinks in linked folders lead
        self._files: list[tuple[int, _Entry]] = []
        self._folders: dict[str, list[tuple[int, _Entry]]] = {}  # by the top folder; with depths
        self._spent = Counter[str]()

    def make(self) -> None:
        self._copy.mkdir(parents=True)
        self._take(_Entry(Path(), self._folder, self._copy), list(os.scandir(self._folder)))
        # The top folders take turns, so that a data set does not use up the entries of the rest.
        while waiting := [name for name, folders in self._folders.items() if folders]:
            name = min(waiting, key=self._spent.__getitem__)
            self._enter(name, heapq.heappop(self._folders[name])[1])
        left = MOST_BYTES
        for size, entry in sorted(self._files):
            if size <= min(left, LARGEST_FILE) and os.access(entry.source, os.R_OK):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copy2(entry.source, entry.copy)
                left -= size
            else:
                self._link(entry, is_large=size > min(left, LARGEST_FILE))

    def _enter(self, top: str, entry: _Entry) -> None:
        left, name = max(MOST_ENTRIES - self._spent.total(), 0), entry.source.name
        try:
            with os.scandir(entry.source) as listing:
                found = list(itertools.islice(listing, MOST_ENTRIES + 1))
        except OSError:
            self._link(entry)
            return
        is_an_environment = _MARKS_OF_AN_ENVIRONMENT & {each.name for each in found}
        if is_an_environment or name == ".git" or name.startswith(scratch.PREFIX):
            self._link(entry)
        elif len(found) > left // 2:
            self._link(entry, is_large=True)
            links = itertools.islice(filter(os.DirEntry.is_symlink, found), _MOST_TARGETS)
            targets = (Path(os.path.realpath(link)) for link in links)
            room = max(_MOST_TARGETS - len(self.exposed), 0)
            self.exposed.update(itertools.islice(filter(self._is_beside, targets), room))
        else:
            self._spent[top] += len(found)
            entry.copy.mkdir()
            self._take(entry, found)

    def _take(self, parent: _Entry, found: list[os.DirEntry[str]]) -> None:
        for each in found:
            entry = _Entry(*(path / each.name for path in parent))
            if each.is_symlink():
                if (followed := self._followed(entry)) is None:
                    continue
                entry = followed
            with contextlib.suppress(FileNotFoundError):
                if each.is_dir():
                    folders = self._folders.setdefault(entry.shown.parts[0], [])
                    heapq.heappush(folders, (len(entry.shown.parts), entry))
                elif each.is_file():
                    self._files.append((each.stat().st_size, entry))
                else:
                    self._link(entry)

    def _followed(self, entry: _Entry) -> _Entry | None:
        """Copies a symlink, and returns the entry of its target if that is yet to be copied."""
        target = Path(os.path.realpath(entry.source))
        if target.is_relative_to(self._folder):
            inside = self._copy / target.relative_to(self._folder)
            is_within = entry.copy.is_relative_to(self._copy)
            entry.copy.symlink_to(
                os.path.relpath(inside, entry.copy.parent) if is_within else inside
            )
            return None
        if os.path.lexists(target) and not self._is_beside(target):  # such as /dev/null, or ..
            entry.copy.symlink_to(target)
            return None
        is_new = target not in self.targets
        place = self._view.with_name("targets") / str(len(self.targets)) / target.name
        entry.copy.symlink_to(self.targets.setdefault(target, place))
        self.targets[target].parent.mkdir(parents=True, exist_ok=True)
        return _Entry(entry.shown, target, place) if is_new and os.path.exists(target) else None

    def _is_beside(self, target: Path) -> bool:
        """Tells whether this is a file or a folder that neither holds the folder nor is in it."""
        is_above = any(each.is_relative_to(target) for each in (self._folder, self._copy))
        is_plain = os.path.isdir(target) or os.path.isfile(target)
        return is_plain and not is_above and not target.is_relative_to(self._folder)

    def _link(self, entry: _Entry, is_large: bool = False) -> None:
        entry.copy.symlink_to(self._view / entry.source.relative_to("/"))
        self.linked.add(entry.source)
        if is_large:
            self.large.append(entry.shown)
