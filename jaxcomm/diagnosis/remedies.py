"""Changes to a worker's environment that may cure a failure, the least costly first.

The NCCL settings are from the page "Environment Variables" of NCCL's user guide.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from jaxcomm.core.redaction import is_secret
from jaxcomm.core.task import EnvOverrides
from jaxcomm.core.text import assignment, printable

# NCCL_P2P_LEVEL is the longest path on which P2P is still used. Each excludes the one before it.
_P2P_LEVELS = {
    "PHB": "no P2P between CPU sockets",
    "PXB": "no P2P through a CPU",
    "PIX": "P2P only below one PCIe switch",
    "NVL": "P2P only over NVLink",
}
_LEVEL_BELOW = {
    "SYS": "PHB",
    "NODE": "PXB",
    "PHB": "PXB",
    "PXB": "PIX",
    "PIX": "NVL",
    "BOARD": "NVL",
}
# These leave the data on the same links.
_CHEAP = (
    ("NCCL_CUMEM_HOST_ENABLE", "0", "/dev/shm in place of cuMem host memory"),
    ("NCCL_CUMEM_ENABLE", "0", "NCCL's older allocator"),
    ("NCCL_NVLS_ENABLE", "0", "no reductions inside the NVSwitch"),
)
_COSTLY = (
    ("NCCL_P2P_DISABLE", "1", "no P2P at all, so traffic goes through host memory"),
    ("NCCL_SHM_DISABLE", "1", "sockets in place of shared memory"),
    ("NCCL_IB_DISABLE", "1", "sockets in place of InfiniBand"),
)
# Workers set these themselves, or they only choose what is logged.
_HARMLESS = ("NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "NCCL_RAS", "NCCL_COMM_ID")
_MOST_DROPPED = 8


@dataclass(frozen=True)
class Remedy:
    changes: EnvOverrides
    effect: str

    @property
    def is_nccls(self) -> bool:
        return self.changes[0][0].startswith("NCCL_")

    @property
    def slows_only_reductions(self) -> bool:
        return self.changes[0][0] == "NCCL_NVLS_ENABLE"

    def __str__(self) -> str:
        """As a line for a shell."""
        return "; ".join(
            f"unset {shlex.quote(name)}" if value is None else f"export {assignment(name, value)}"
            for name, value in self.changes
        )


def remedies(user: Mapping[str, str], distance: str | None, warnings: str = "") -> list[Remedy]:
    """`distance` is that of the failing link, if known: "NVLink", or a path such as "SYS".

    A setting that NCCL's own `warnings` suggest goes first.
    """

    def setting(rows: Iterable[tuple[str, str, str]]) -> list[Remedy]:
        return [
            Remedy(((name, new),), effect) for name, new, effect in rows if user.get(name) != new
        ]

    levels = [
        ("NCCL_P2P_LEVEL", level, effect)
        for level, effect in _P2P_LEVELS.items()
        if distance is None or _LEVEL_BELOW.get(distance) == level
    ]
    dropping = list(_dropping(user))[:_MOST_DROPPED]
    everything = [*setting(_CHEAP), *dropping, *setting(levels), *setting(_COSTLY)]
    return sorted(everything, key=lambda each: "{}={}".format(*each.changes[0]) not in warnings)


def _dropping(user: Mapping[str, str]) -> Iterator[Remedy]:
    for name, value in sorted(user.items()):
        if name.startswith("NCCL_") and not name.startswith(_HARMLESS) and not is_secret(name):
            # The effect is printed as a comment, which a line break would end.
            yield Remedy(((name, None),), printable(f"without your {assignment(name, value)}"))
    flags = user.get("XLA_FLAGS", "").split()
    for flag in flags:
        if flag.startswith("--") and "device_count" not in flag:
            rest = " ".join(other for other in flags if other != flag)
            yield Remedy((("XLA_FLAGS", rest or None),), f"without your {shlex.quote(flag)}")
