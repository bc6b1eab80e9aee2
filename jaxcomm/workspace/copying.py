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
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


class _Entry(NamedTuple):
    path: Path  # below the folder
    origin: int  # the number of the original that holds it
    within: Path  # below that original


class FolderCopy:
    """A copy of `folder`. Each link leads to `through`/N, which is to show original number N.

    The folder is original 0. A symlink that leaves it, as to a run's checkpoints, adds another.
    """

    def __init__(self, folder: Path, copy: Path, through: Path) -> None:
        self._folder, self._copy, self._through = folder, copy, through
        self.originals = [folder]
        self.needed = {0}  # the numbers of the originals that links lead to
        self.large: list[Path] = []
        self._files: list[tuple[int, _Entry]] = []
        self._folders: dict[str, list[tuple[int, _Entry]]] = {}  # by the top folder; with depths
        self._spent = Counter[str]()

    def make(self) -> None:
        self._copy.mkdir(parents=True)
        top = _Entry(Path(), 0, Path())
        self._take(top, list(os.scandir(self._folder)))
        # The top folders take turns, so that a data set does not use up the entries of the rest.
        while waiting := [name for name, folders in self._folders.items() if folders]:
            name = min(waiting, key=self._spent.__getitem__)
            self._enter(name, heapq.heappop(self._folders[name])[1])
        left = MOST_BYTES
        for size, entry in sorted(self._files):
            if size <= min(left, LARGEST_FILE) and os.access(self._source(entry), os.R_OK):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copy2(self._source(entry), self._copy / entry.path)
                left -= size
            else:
                self._link(entry, is_large=size > min(left, LARGEST_FILE))

    def _enter(self, top: str, entry: _Entry) -> None:
        left = max(MOST_ENTRIES - self._spent.total(), 0)
        try:
            with os.scandir(self._source(entry)) as listing:
                found = list(itertools.islice(listing, left + 1))
        except OSError:
            self._link(entry, is_large=False)
            return
        is_an_environment = _MARKS_OF_AN_ENVIRONMENT & {each.name for each in found}
        if (
            is_an_environment
            or entry.path.name.startswith(scratch.PREFIX)
            or entry.path.name == ".git"
        ):
            self._link(entry, is_large=False)
        elif len(found) > left // 2:
            self._link(entry, is_large=True)
        else:
            self._spent[top] += len(found)
            (self._copy / entry.path).mkdir()
            self._take(entry, found)

    def _take(self, parent: _Entry, found: list[os.DirEntry[str]]) -> None:
        for each in found:
            entry = _Entry(parent.path / each.name, parent.origin, parent.within / each.name)
            if each.is_symlink():
                if (followed := self._followed(entry)) is None:
                    continue
                entry = followed
            with contextlib.suppress(FileNotFoundError):
                if each.is_dir():
                    folders = self._folders.setdefault(entry.path.parts[0], [])
                    heapq.heappush(folders, (len(entry.path.parts), entry))
                elif each.is_file():
                    self._files.append((each.stat().st_size, entry))
                else:
                    self._link(entry, is_large=False)

    def _followed(self, entry: _Entry) -> _Entry | None:
        """Returns the entry of a symlink's target, or None if the link is kept as a link."""
        target, link = Path(os.path.realpath(self._source(entry))), self._copy / entry.path
        if target.is_relative_to(self._folder):
            inside = target.relative_to(self._folder)
            link.symlink_to(os.path.relpath(self._copy / inside, link.parent))
        elif any(each.is_relative_to(target) for each in (self._folder, self._copy)) or not (
            os.path.isdir(target) or os.path.isfile(target)
        ):
            link.symlink_to(target)
        else:
            if target not in self.originals:
                self.originals.append(target)
            return _Entry(entry.path, self.originals.index(target), Path())
        return None

    def _source(self, entry: _Entry) -> Path:
        return self.originals[entry.origin] / entry.within

    def _link(self, entry: _Entry, is_large: bool) -> None:
        (self._copy / entry.path).symlink_to(self._through / str(entry.origin) / entry.within)
        self.needed.add(entry.origin)
        if is_large:
            self.large.append(entry.path)
