"""How virtual CPU devices and NVIDIA's GPUs differ."""

from dataclasses import dataclass, replace
from typing import Literal

PlatformName = Literal["cpu", "gpu"]
_MIB = 1 << 20


@dataclass(frozen=True)
class Platform:
    """The traits of a kind of device. Code asks for a trait, and never for the name."""

    name: PlatformName | None  # as in a report
    # The devices are slices of the host: any number can be had, every process has them all,
    # and all their links are one memory.
    virtual: bool = False
    # Each device is a card that NVML describes, and that has one live worker at a time.
    has_cards: bool = False
    # Transfers go through NCCL, which first creates a communicator, and has settings.
    uses_nccl: bool = False
    rounds_products: bool = False  # to TF32, unless the highest precision is asked for
    sums_in_one_order: bool = True  # false where atomic additions reorder sums
    slow_share: float = 0.5  # of the usual speed, below which a link is slow
    straggler_share: float = 0.8  # likewise for a device; healthy cards differ by under a tenth
    message_bytes: int = 64 * _MIB  # of a large message
    ballast_bytes: int = 4 * _MIB  # of a pipeline's hop: 1,024 tokens of width 2,048 in bfloat16
    timed_bytes: int = 32 * _MIB  # the largest message of jaxcomm bandwidth
    remedies_at_once: int = 1  # how many the search for a cure tries in parallel
    most_processes: int | None = None  # in one task; None is one for each device

    def large_bytes(self, devices: int) -> int:
        """Returns the size of a large message. Virtual devices divide that size among them."""
        return self.message_bytes // (max(devices, 8) if self.virtual else 1)


CPU = Platform(
    "cpu",
    virtual=True,
    slow_share=0.2,  # they share their cores with all else, so only a gross gap counts
    straggler_share=0.6,
    ballast_bytes=_MIB // 16,  # the size of a message means little where all links are one memory
    timed_bytes=4 * _MIB,
    remedies_at_once=16,  # which saves time-outs
    most_processes=4,  # as each costs memory
)
CUDA = Platform(
    "gpu", has_cards=True, uses_nccl=True, rounds_products=True, sums_in_one_order=False
)
# Only verify and sweep run on these two.
OTHER_GPU = replace(CUDA, has_cards=False, uses_nccl=False)
UNKNOWN = Platform(None)  # another accelerator; or JAX did not start


def named(name: str | None, is_nvidias: bool = True) -> Platform:
    """Looks up a platform by its name in a report, or by the name of JAX's backend."""
    return {"cpu": CPU, "gpu": CUDA if is_nvidias else OTHER_GPU}.get(name or "", UNKNOWN)
