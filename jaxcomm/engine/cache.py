"""Chooses the folders in which workers keep compiled programs, and refuses one that is not safe."""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxcomm.core.errors import UsageError
from jaxcomm.core.node import Machine

_PACKAGE = Path(__file__).parents[1]
_SOURCES = ("checks/programs", "device", "models")
_SETTINGS = re.compile(r"(?!CUDA_VISIBLE)(JAX|XLA|TF|NCCL|CUDA|CUDNN|CUBLAS|LD|NVIDIA_TF32)_")
_OURS = re.compile(r"jaxcomm-programs-[0-9a-f]{32}")
_UNUSED_SECONDS = 30 * 86400


def part_for(path: str, machine: Machine, settings: Mapping[str, str]) -> str:
    """Returns the part of the cache for this software, and removes parts that nothing uses."""
    digest = hashlib.sha256(repr(list(_software(machine, settings))).encode()).hexdigest()
    try:
        folder = _private_folder(path)
        own = folder / f"jaxcomm-programs-{digest[:32]}"
        with contextlib.suppress(OSError):  # a cache that is read-only still serves
            if not own.is_dir():
                own.unlink(missing_ok=True)
            own.mkdir(0o700, exist_ok=True)
            own.touch()
            for other in (each for each in folder.iterdir() if _OURS.fullmatch(each.name)):
                if time.time() - other.lstat().st_mtime > _UNUSED_SECONDS:
                    discard(str(other))
        if own.exists():
            _require_private(own)
    except OSError as error:
        raise UsageError(f"cannot use {path!r} as a cache: {error.strerror}") from None
    return str(own)


def discard(part: str) -> None:
    shutil.rmtree(part, ignore_errors=True)


def _private_folder(path: str) -> Path:
    """Makes the folder if it is missing. What it holds is run as code."""
    folder = Path(os.path.realpath(path))
    for each in (*reversed(folder.parents), folder):
        each.mkdir(0o700, exist_ok=True)
        _require_private(each, may_be_sticky=each != folder)
    return folder


def is_private(found: os.stat_result, may_be_sticky: bool = False) -> bool:
    """Tells whether only this user and root can change the file or folder."""
    is_open = found.st_mode & 0o022 and not (may_be_sticky and found.st_mode & stat.S_ISVTX)
    return not is_open and found.st_uid in (0, os.geteuid())


def _require_private(folder: Path, may_be_sticky: bool = False) -> None:
    if not is_private(folder.stat(), may_be_sticky):
        raise UsageError(f"the cache would run code that others can write, in {str(folder)!r}")


def _software(machine: Machine, settings: Mapping[str, str]) -> Iterator[object]:
    """Yields all that a compiled program may depend on, except the cards, which workers add."""
    driver = machine.node.driver
    yield sys.version, machine.versions, driver.version, driver.cuda_version
    yield sorted(each for each in settings.items() if _SETTINGS.match(each[0]))
    # The time of an installation tells apart two builds that have one version.
    installed = (each for entry in sys.path for each in Path(entry).glob("*.dist-info"))
    named = (settings.get("XLA_FLAGS", ""), shutil.which("ptxas", path=settings.get("PATH")) or "")
    for path in sorted([*installed, *map(Path, filter(os.path.isfile, named))]):
        yield path.name, path.stat().st_mtime_ns
    for part in _SOURCES:
        yield [each.read_bytes() for each in sorted((_PACKAGE / part).resolve().rglob("*.py"))]
    yield re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[:1]
