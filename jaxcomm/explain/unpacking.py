"""Opens the logs in a file: the file itself, decompressed if need be, or an archive's members."""

import bz2
import functools
import gzip
import io
import lzma
import math
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

MOST_MEMBERS = 10_000
MOST_BYTES = 4 << 30
LONGEST_NAME = 4096
# Beyond this size, a file may not unpack to more than so many times its own.
FREE_BYTES, MOST_RATIO = 128 << 20, 500
_MOST_HEADER_BYTES = 1 << 20
_CHUNK = 1 << 18
_MOST_PADDING = 1 << 22
_PACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
_ZIP = b"PK\x03\x04"
_LONG_NAME = f"the name of one of its files has more than {LONGEST_NAME:,} characters"
_OF_A_MAC = ("._", ".DS_Store")


class Unreadable(Exception):
    """The rest of a file cannot be read. The message says why."""


# zipfile raises RuntimeError for a password, and for a method that it lacks.
_DAMAGE = (
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


class _Limited(io.RawIOBase):
    """An unpacked stream that is read only up to a limit, as a small file can hold any amount."""

    def __init__(self, file: Any, spend: Callable[[int], object] = int) -> None:
        self._file, self._spend = file, spend
        self.position, self.headers_end = 0, math.inf

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.position > self.headers_end:
            raise Unreadable(_LONG_NAME)
        data = self._file.read1(min(len(buffer), _CHUNK))
        self._spend(len(data))
        self.position += len(data)
        buffer[: len(data)] = data
        return len(data)


class _Budget:
    """How much one file, with all that is packed in it, may unpack to."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self._spent, self._refusal = file, 0, ""
        if file.seekable():
            self._read, self._size = file.tell, os.fstat(file.fileno()).st_size
        else:
            pipe = _Limited(file)
            self.file, self._read, self._size = io.BufferedReader(pipe), lambda: pipe.position, 0

    def spend(self, size: int) -> None:
        self._spent += size
        self._require(self._spent, self._read())

    def require(self, size: int = 0) -> None:
        """Refuses early what is announced to be too large."""
        self._require(self._spent + size, self._size or MOST_BYTES)

    def _require(self, unpacked: int, packed: int) -> None:
        if unpacked > max(FREE_BYTES, MOST_RATIO * packed):
            self._refusal = f"{MOST_RATIO} times its size"
        elif unpacked > MOST_BYTES:
            self._refusal = f"{MOST_BYTES >> 30} GiB"
        if self._refusal:
            raise Unreadable(f"it unpacks to more than {self._refusal}; unpack it first")

    def unpacked(self, file: IO[bytes]) -> IO[bytes]:
        start = _start(file)
        for magic, opened in _PACKERS.items():
            if start.startswith(magic):
                return self.counted(opened(file))
        return file

    def counted(self, file: IO[bytes]) -> IO[bytes]:
        return io.BufferedReader(_Limited(file, self.spend))


Member = tuple[str, Callable[[], IO[bytes]] | None]  # a folder or a link has nothing to open


def logs_in(name: str, file: IO[bytes]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yields each log's name and chunks. This iterator and the chunks may raise Unreadable."""
    try:
        budget = _Budget(file)
        file = budget.unpacked(budget.file)
        if _start(file).startswith(_ZIP):
            yield from _logs_among(name, _zip_members(file, budget), budget)
        elif _is_tar(file):
            yield from _logs_among(name, _tar_members(file, budget), budget)
        else:
            yield name, _chunks(lambda: file)
    except _DAMAGE as error:
        raise Unreadable(_reason(error)) from None


def _zip_members(file: IO[bytes], budget: _Budget) -> Iterator[Member]:
    if not file.seekable():
        raise Unreadable("a zip archive must be a file, not a pipe or packed again")

    def opened(member: zipfile.ZipInfo) -> IO[bytes]:
        budget.require(member.file_size)
        return budget.counted(archive.open(member))

    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            yield member.filename, None if member.is_dir() else functools.partial(opened, member)


def _tar_members(file: IO[bytes], budget: _Budget) -> Iterator[Member]:
    # tarfile reads a long name in one piece, so the bytes between two members are limited.
    stream = _Limited(file)
    stream.headers_end = _MOST_HEADER_BYTES
    with tarfile.open(fileobj=io.BufferedReader(stream), mode="r|") as archive:
        for member in archive:
            stream.headers_end = archive.offset + _MOST_HEADER_BYTES
            budget.require(member.size)
            # The holes of a sparse file are no part of the stream.
            budget.spend(member.size if member.issparse() else 0)
            extracted = functools.partial(_extracted, archive, member)
            yield member.name, extracted if member.isfile() else None
        # tarfile takes a cut between members, or a damaged header, for the end. Reading on also
        # has gzip and xz compare their checksums.
        stream.headers_end = math.inf
        padding = archive.fileobj.read(_MOST_PADDING)
        if len(padding) < tarfile.BLOCKSIZE:
            raise Unreadable("its end is missing")
        if padding.strip(b"\0"):
            raise Unreadable("it is damaged")


def _extracted(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    file = archive.extractfile(member)
    assert file is not None
    return file


def _logs_among(
    archive: str, members: Iterator[Member], budget: _Budget
) -> Iterator[tuple[str, Iterator[bytes]]]:
    def opened(open_member: Callable[[], IO[bytes]]) -> IO[bytes]:
        return _no_archive(budget.unpacked(open_member()))

    for number, (name, open_member) in enumerate(members):
        if number == MOST_MEMBERS:
            raise Unreadable(f"it has more than {MOST_MEMBERS:,} files; unpack it first")
        if len(name) > LONGEST_NAME:
            raise Unreadable(_LONG_NAME)
        if open_member and not posixpath.basename(name).startswith(_OF_A_MAC):
            yield f"{archive}/{name}", _chunks(functools.partial(opened, open_member))
        budget.require()


def _no_archive(file: IO[bytes]) -> IO[bytes]:
    if _start(file).startswith(_ZIP) or _is_tar(file):
        raise Unreadable("it is an archive inside another; unpack it first")
    return file


def _chunks(open_file: Callable[[], IO[bytes]]) -> Iterator[bytes]:
    """Yields a file's bytes until any damage: a killed job may leave a compressed file cut off."""
    try:
        file: Any = open_file()
        yield from iter(lambda: file.read1(_CHUNK), b"")
    except _DAMAGE as error:
        raise Unreadable(_reason(error)) from None


def _is_tar(file: IO[bytes]) -> bool:
    return _start(file)[257:263] in (b"ustar\0", b"ustar ")


def _start(file: Any) -> bytes:
    return bytes(file.peek(tarfile.BLOCKSIZE))


def _reason(error: Exception) -> str:
    if "is encrypted" in str(error):
        return "it needs a password"
    return getattr(error, "strerror", None) or str(error)
