"""Turns files of any encoding and size into blocks of lines in UTF-8."""

import codecs
import contextlib
import importlib
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

from jaxcomm.core.errors import UsageError

STANDARD_INPUT = "-"
_BLOCK = 1 << 18
_OVERLAP = 1024
_PACKED = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "lzma"} | {b"BZh%d" % n: "bz2" for n in range(1, 10)}
_BINARY_MARKS = (b"\x7fELF", b"\x89PNG", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"%PDF", b"\x93NUMPY")
_REPORT = re.compile(rb'\{\s*"format": \d+,\s*"command": "\w+",\s*"verdict": ')


class NotText(UsageError):
    """A file is empty, binary, or for another reason no log."""


def files_in(paths: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each file once, and whether the user named it rather than its folder."""
    seen = set()
    for path in paths:
        named = path == STANDARD_INPUT or not os.path.isdir(path)
        for file in [path] if named else _files_under(path):
            if (real := file if file == STANDARD_INPUT else os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file, named


def _files_under(top: str) -> Iterator[str]:
    """Folders that cannot be listed come last, so that the failure to read them is reported."""
    refusals: list[OSError] = []
    for folder, inner, names in os.walk(top, onerror=refusals.append):
        inner.sort()
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names)))
    yield from (refusal.filename for refusal in refusals)


class Blocks:
    """Each ends with a line. One that is longer than a block comes in overlapping pieces."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else path
        self._path = path
        self.damage: str | None = None  # why the end could not be read

    def __iter__(self) -> Iterator[tuple[bytes, bool]]:
        """A block, and whether its last line goes on in the next."""
        rest, any_text = b"", False
        for data in self._decoded():
            data, any_text = rest + data, any_text or bool(data.strip(b" \t\r\n\0"))
            if (end := data.rfind(b"\n")) >= 0:
                rest = data[end + 1 :]
                yield data[:end], False
            elif len(data) > _BLOCK:
                rest = data[-_OVERLAP:]
                yield data, True
            else:
                rest = data
        if not any_text:
            state = f"cannot be unpacked: {self.damage}" if self.damage else "is empty"
            raise NotText(f"{self.name} {state}")
        if rest:
            yield rest, False

    def _decoded(self) -> Iterator[bytes]:
        raw, decoder = self._unpacked(), None
        first = next(raw, b"")
        if encoding := _wide_encoding(first):
            decoder = codecs.getincrementaldecoder(encoding)("replace")
            first = decoder.decode(first).encode()
        if _is_binary(first[: 1 << 14]):
            raise NotText(f"{self.name} is a binary file, not a log")
        if _REPORT.match(first):
            raise NotText(f"{self.name} is a report of jaxcomm, not a log; use jaxcomm report")
        yield first.removeprefix(codecs.BOM_UTF8)
        for data in raw:
            yield decoder.decode(data).encode() if decoder else data

    def _unpacked(self) -> Iterator[bytes]:
        try:
            with self._open() as file:
                start = file.peek(8)  # type: ignore[attr-defined]
                packer = next((m for mark, m in _PACKED.items() if start.startswith(mark)), None)
                if packer is None:
                    yield from iter(lambda: file.read(_BLOCK), b"")
                else:
                    yield from self._unpack(packer, file)
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from None

    def _unpack(self, packer: str, file: IO[bytes]) -> Iterator[bytes]:
        """A job that was killed may leave a file without its end."""
        module = importlib.import_module(packer)
        try:
            with module.open(file) as unpacked:
                yield from iter(lambda: unpacked.read1(_BLOCK), b"")
        except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
            self.damage = str(error)

    def _open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        if self._path != STANDARD_INPUT:
            # Without O_NONBLOCK, opening a pipe that nobody writes to would wait for ever.
            file = open(self._path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK))  # noqa: SIM115
            os.set_blocking(file.fileno(), True)
            return file
        if sys.stdin is None:
            raise NotText("standard input is closed")
        return contextlib.nullcontext(sys.stdin.buffer)


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = (start[offset:400:2].count(0) / len(start[:400] or b" ") * 2 for offset in (0, 1))
    if min(even, odd) < 0.1 and max(even, odd) > 0.7:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_binary(start: bytes) -> bool:
    """A run of zeros counts once: network file systems leave such holes in logs."""
    text = re.sub(b"\0+", b"\0", start).decode(errors="replace")
    controls = len(re.findall("[\0-\x06\x0e-\x1a\x1c-\x1f]", text))
    odd = controls + text.count("\ufffd")
    return start.startswith(_BINARY_MARKS) or (
        controls > max(2, len(text) / 30) and odd > len(text) / 4
    )
