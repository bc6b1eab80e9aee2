"""Opens the logs in a file: the file itself, decompressed if need be, or an archive's members."""

import bz2
import functools
import gzip
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

MOST_MEMBERS = 10_000
MOST_BYTES = 4 << 30
_CHUNK = 1 << 18
_MOST_PADDING = 1 << 22
_PACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
_ZIP = b"PK\x03\x04"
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


def logs_in(name: str, file: IO[bytes]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yields each log's name and chunks. This iterator and the chunks may raise Unreadable."""
    try:
        file = _unpacked(file)
        if _start(file).startswith(_ZIP):
            yield from _limited(name, _zip_members(file))
        elif _is_tar(file):
            yield from _limited(name, _tar_members(file))
        else:
            yield name, _chunks(lambda: file)
    except _DAMAGE as error:
        raise Unreadable(_reason(error)) from None


Member = tuple[str, Callable[[], IO[bytes]]]


def _zip_members(file: IO[bytes]) -> Iterator[Member]:
    if not file.seekable():
        raise Unreadable("a zip archive must be a file, not a pipe")
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, functools.partial(archive.open, member)


def _tar_members(file: IO[bytes]) -> Iterator[Member]:
    with tarfile.open(fileobj=file, mode="r|") as archive:
        for member in archive:
            if member.isfile():
                yield member.name, functools.partial(_extracted, archive, member)
        # tarfile takes a cut between members, or a damaged header, for the end. Reading on also
        # has gzip and xz compare their checksums.
        padding = archive.fileobj.read(_MOST_PADDING)
        if len(padding) < tarfile.BLOCKSIZE:
            raise Unreadable("its end is missing")
        if padding.strip(b"\0"):
            raise Unreadable("it is damaged")


def _extracted(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    file = archive.extractfile(member)
    assert file is not None
    return file


def _limited(archive: str, members: Iterator[Member]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yields members up to a limit on count and size, as a small archive can hold any amount."""
    size = 0

    def counted(open_member: Callable[[], IO[bytes]]) -> Iterator[bytes]:
        nonlocal size
        for chunk in _chunks(lambda: _no_archive(_unpacked(open_member()))):
            if (size := size + len(chunk)) > MOST_BYTES:
                return
            yield chunk

    for number, (name, open_member) in enumerate(members):
        if number == MOST_MEMBERS:
            raise Unreadable(f"it has more than {MOST_MEMBERS:,} files; unpack it first")
        if not posixpath.basename(name).startswith(_OF_A_MAC):
            yield f"{archive}/{name}", counted(open_member)
        if size > MOST_BYTES:
            raise Unreadable(f"it holds more than {MOST_BYTES >> 30} GiB; unpack it first")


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


def _unpacked(file: IO[bytes]) -> IO[bytes]:
    start = _start(file)
    return next((opened(file) for m, opened in _PACKERS.items() if start.startswith(m)), file)


def _is_tar(file: IO[bytes]) -> bool:
    return _start(file)[257:263] in (b"ustar\0", b"ustar ")


def _start(file: Any) -> bytes:
    return bytes(file.peek(tarfile.BLOCKSIZE))


def _reason(error: Exception) -> str:
    if "is encrypted" in str(error):
        return "it needs a password"
    return getattr(error, "strerror", None) or str(error)
