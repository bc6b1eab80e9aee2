"""Measures the memory and the disk space that are left beside the job."""

import contextlib
import os
import re
import resource
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jax

from jaxcomm.device import compat
from jaxcomm.device.compat import JaxDevice

_CGROUP = Path("/sys/fs/cgroup")
_LIMITS_AND_USAGES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)
_UNKNOWN_BYTES = 8 << 30
_USABLE = 0.8  # of what is free; the rest is for fragmentation and for the kernels' scratch space


def shortage(needed: int, free: int | None, where: str) -> str:
    """Says how much is lacking, or returns an empty string if nothing is."""
    if free is None or needed <= free:
        return ""
    lacks = (needed - free - 1 >> 20) + 1
    return f"it needs about {needed >> 20:,} MiB of {where}, which is {lacks:,} MiB too many"


def lacking(each: int, devices: Sequence[JaxDevice]) -> str:
    """Says what is lacking for so many bytes on each device. Virtual ones share the host's."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    if all(device.platform == "cpu" for device in own):
        return shortage(each * len(own), _usable(free_on_the_host()), "the host's memory")
    return shortage(each, _usable(free_on(own)), "each device's memory")


def lacking_to_run(compiled: jax.stages.Compiled, devices: Sequence[JaxDevice]) -> str:
    sizes = compiled.memory_analysis()
    arguments, results, scratch, shared = (
        getattr(sizes, f"{part}_size_in_bytes", 0)
        for part in ("argument", "output", "temp", "alias")
    )
    return lacking(arguments + results + scratch - shared, devices)


def memory_of(device: JaxDevice) -> int:
    """The platform allocator tells no limit, so all cards then count as equally small."""
    return int((device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_BYTES))


def _usable(free: int | None) -> int | None:
    return None if free is None else int(_USABLE * free)


def free_on(devices: Iterable[JaxDevice]) -> int | None:
    """Returns the bytes that XLA may still take on the fullest device, if any has a limit."""
    stats = (device.memory_stats() or {} for device in devices)
    limited = (each for each in stats if each.get("bytes_limit"))
    return min((int(each["bytes_limit"] - each["bytes_in_use"]) for each in limited), default=None)


def free_in(folder: str) -> int:
    """Returns the room for files. Those of a tmpfs take memory too."""
    free, device = shutil.disk_usage(folder).free // 2, os.stat(folder).st_dev
    mount = rf" {os.major(device)}:{os.minor(device)} .* - tmpfs "
    if re.search(mount, Path("/proc/self/mountinfo").read_text(errors="replace")):
        return min(free, (free_on_the_host() or 0) // 2) if compat.platform().virtual else 0
    return free


def size_of_the_host() -> int:
    limits = [_field("/proc/meminfo", "MemTotal") << 10]
    for name, _ in _LIMITS_AND_USAGES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((_CGROUP / name).read_text()))
    return min(limits)


def free_on_the_host() -> int | None:
    return min(_room_on_the_host(), default=None)


def _room_on_the_host() -> Iterator[int]:
    with contextlib.suppress(OSError, IndexError):
        yield _field("/proc/meminfo", "MemAvailable") << 10
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield limit - (_field("/proc/self/status", "VmSize") << 10)
    for names in _LIMITS_AND_USAGES:
        with contextlib.suppress(OSError, ValueError, IndexError):
            most, used = (_CGROUP / name for name in names)
            cache = _field(str(most.with_name("memory.stat")), "inactive_file")
            yield int(most.read_text()) - int(used.read_text()) + cache


def _field(path: str, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", Path(path).read_text(), re.M)[0])
