"""Finds the files that the user means, and collects the clues in each log."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

from jaxcomm.core.decoding import decoded, is_binary
from jaxcomm.core.errors import UsageError
from jaxcomm.explain.clues import Clues
from jaxcomm.explain.line_filter import LineFilter
from jaxcomm.explain.unpacking import Unreadable, logs_in

STANDARD_INPUT = "-"
_BLOCK = 1 << 18
_OVERLAP = 1024
_BINARY_MARKS = (
    "\x7fELF",
    "\ufffdPNG",
    "(\ufffd/\ufffd",
    "%PDF",
    "\ufffdNUMPY",
    "7z\ufffd",
    "Rar!",
)
_REPORT = re.compile(r'\{\s*"format": \d+,\s*"command": "\w+",\s*"verdict": ')


class NoLog(UsageError):
    """The file is empty or is a jaxcomm report, so it cannot hide a failure."""


def files_in(paths: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Yields each file once, and whether the user named it rather than its folder."""
    seen = set()
    for path in paths:
        named = path == STANDARD_INPUT or not os.path.isdir(path)
        for file in [path] if named else _files_under(path):
            if (real := file if file == STANDARD_INPUT else os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file, named


def _files_under(top: str) -> Iterator[str]:
    """Yields the files, and then unlistable folders, so that reading those reports an error."""
    refusals: list[OSError] = []
    for folder, inner, names in os.walk(top, onerror=refusals.append):
        inner.sort()
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names)))
    yield from (refusal.filename for refusal in refusals)


def open_file(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if path != STANDARD_INPUT:
        # Without O_NONBLOCK, opening a pipe that nobody writes to would wait for ever.
        file = open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK))  # noqa: SIM115
        os.set_blocking(file.fileno(), True)
        return file
    if sys.stdin is None:
        raise UsageError("standard input is closed")
    return contextlib.nullcontext(sys.stdin.buffer)


class Blocks:
    """A log in blocks of whole lines. A line longer than a block comes in overlapping pieces."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks
        self.damage: str | None = None  # why the end could not be read

    def __iter__(self) -> Iterator[tuple[bytes, bool]]:
        """Yields each block, and whether its last line continues in the next."""
        rest, any_text = b"", False
        for text in decoded(self._until_damage()):
            if not any_text and (any_text := bool(text.strip())):
                _require_a_log(text)
            data = rest + text.encode()
            if (end := data.rfind(b"\n")) >= 0:
                rest = data[end + 1 :]
                yield data[:end], False
            elif len(data) > _BLOCK:
                rest = data[-_OVERLAP:]
                yield data, True
            else:
                rest = data
        if not any_text:
            raise Unreadable(self.damage) if self.damage else NoLog("is empty")
        if rest:
            yield rest, False

    def _until_damage(self) -> Iterator[bytes]:
        try:
            yield from self._chunks
        except Unreadable as error:
            self.damage = str(error)


def _require_a_log(start: str) -> None:
    if start.startswith(_BINARY_MARKS) or is_binary(start):
        raise Unreadable("it is a binary file, not a log")
    if _REPORT.match(start):
        raise NoLog("is a report of jaxcomm, not a log; use jaxcomm report")


@dataclass
class Scan:
    clues: Clues = field(default_factory=Clues)
    lengths: dict[str, int] = field(default_factory=dict)  # of each log, in lines
    unread: list[str] = field(default_factory=list)  # a failure may hide there
    passed_over: list[str] = field(default_factory=list)


def scan_files(paths: Sequence[str]) -> Scan:
    scan = Scan()
    for path, named in files_in(paths):
        name = "standard input" if path == STANDARD_INPUT else path
        try:
            with open_file(path) as file:
                for log, chunks in logs_in(name, file):
                    _scan_log(log, chunks, scan)
        except OSError as error:
            if named:
                raise UsageError(f"cannot read {name}: {error.strerror}") from None
            scan.unread.append(f"cannot read {name}: {error.strerror}")
        except Unreadable as error:
            scan.unread.append(f"cannot read {name} to its end: {error}")
    if not scan.lengths:
        reasons = [*scan.unread, *scan.passed_over]
        raise UsageError(reasons[0] if reasons else f"there is no file in {', '.join(paths[:3])}")
    return scan


def _scan_log(name: str, chunks: Iterable[bytes], scan: Scan) -> None:
    blocks, line_filter = Blocks(chunks), LineFilter(scan.clues.read, scan.clues.skim)
    scan.clues.begin(name)
    try:
        line_filter.feed(blocks)
    except NoLog as error:
        scan.passed_over.append(f"{name} {error}")
    except Unreadable as error:
        scan.unread.append(f"cannot read {name}: {error}")
    else:
        scan.lengths[name] = line_filter.lines
        if blocks.damage:
            scan.unread.append(
                f"cannot read {name} after line {line_filter.lines:,}: {blocks.damage}"
            )
