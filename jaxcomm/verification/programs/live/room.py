"""Whether there is room to run a program again, whole, on one device."""

import contextlib
import re
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxcomm.device import compat, proof
from jaxcomm.verification.programs.live.calls import bytes_of

# Of its arguments and results: the host holds several reruns, and the bounds that they give.
_COPIES_ON_THE_HOST, _COPIES_ON_A_DEVICE = 10, 2
_CGROUP = Path("/sys/fs/cgroup")
_LIMITS_AND_USAGES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def lacking(leaves: Sequence[Any], compiled: Any = None) -> str:
    """What stands in the way, if anything does."""
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        return "it spans several processes"
    held, scratch = bytes_of(leaves), 0
    if compiled:
        devices = max(len(x.sharding.device_set) for x in leaves if hasattr(x, "sharding"))
        scratch = devices * proof.scratch_bytes(compiled)
    on_a_device = _COPIES_ON_A_DEVICE * (held + scratch)
    on_the_host = _COPIES_ON_THE_HOST * held + on_a_device * compat.platform().virtual
    for needed, free, where in (
        (on_a_device, _free_on_the_device(), "one device"),
        (on_the_host, min(_free_on_the_host(), default=None), "the host"),
    ):
        if free is not None and needed > free:
            sizes = f"about {needed >> 20:,} MiB of {where}, which has {free >> 20:,} MiB free"
            return f"that would take {sizes}"
    return ""


def _free_on_the_device() -> int | None:
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(stats["bytes_limit"] - stats["bytes_in_use"]) if stats.get("bytes_limit") else None


def _free_on_the_host() -> Iterator[int]:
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
