"""What a run knows of the machine that it runs on."""

from dataclasses import dataclass, field

from jaxcomm.core import platforms
from jaxcomm.core.events import Device
from jaxcomm.core.node import Gpu, GpuPair, Node
from jaxcomm.core.platforms import Platform
from jaxcomm.core.task import Devices


@dataclass(frozen=True)
class Machine:
    """JAX's devices, and the facts of their node. Device n is the card `node.gpus[n]`."""

    platform: Platform = platforms.UNKNOWN
    devices: tuple[Device, ...] = ()
    node: Node = field(default_factory=Node)
    versions: dict[str, str] = field(default_factory=dict)  # of Python and its packages
    unusable: Devices = ()  # JAX can make no context on these, or another job has filled them
    mask: str | None = None  # the user's CUDA_VISIBLE_DEVICES

    @property
    def models(self) -> list[Gpu]:
        """The devices under the names that XLA compares. An unusable one has none."""
        return [
            Gpu()
            if n in self.unusable
            else Gpu(d.model, d.uuid, d.ordinal, capability=d.capability)
            for n, d in enumerate(self.devices)
        ]

    def pair_of(self, ends: Devices) -> GpuPair | None:
        """What NVML knows of the link between two devices."""
        gpus = self.node.gpus
        known = self.platform.has_cards and ends and max(ends) < len(gpus)
        indices = {gpus[end].index for end in ends} if known else None
        return next((pair for pair in self.node.pairs if set(pair.indices) == indices), None)
