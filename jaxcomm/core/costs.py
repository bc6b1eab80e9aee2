"""What a program costs: memory on a device, collectives, and time to compile and to run."""

from dataclasses import dataclass

from jaxcomm.core.text import count
from jaxcomm.core.wire import Event


@dataclass(frozen=True)
class Arrays:
    """The arrays of one shape that one line makes on each device, by one kind of operation."""

    kind: str = ""  # a collective's name, or empty for any buffer
    shape: str = ""  # as XLA writes it, such as "f32[8,16]"
    source: str = ""  # a file and a line
    number: int = 1  # in the program's text, so a loop's body counts once
    size: int = 0  # of them all, in bytes

    def __str__(self) -> str:
        what = f"{self.number} x " * (self.number > 1) + f"{self.kind} of " * bool(self.kind)
        where = f", at {self.source}" * bool(self.source)
        return f"{what}{self.shape}, {in_bytes(self.size)}{where}"


class Cost(Event):
    """The figures of one program. A later event for the same program replaces an earlier one."""

    program: str = ""  # tells the programs of one function apart, by their arguments' types
    target: str = ""  # the GPU that it was compiled for; empty for the devices that it ran on
    devices: int = 1
    arguments: int = 0  # bytes on each device, as are the next three
    results: int = 0  # that take no argument's place
    scratch: int = 0
    capacity: int = 0  # or 0 where that is unknown
    compile_seconds: float = 0.0
    step_seconds: tuple[float, ...] = ()  # of runs after the first
    collectives: tuple[Arrays, ...] = ()  # the largest first
    buffers: tuple[Arrays, ...] = ()  # the largest only
    rematerialised: tuple[Arrays, ...] = ()  # gathered whole, as XLA found no better way to reshard

    @property
    def memory(self) -> int:
        return self.arguments + self.results + self.scratch

    @property
    def step(self) -> float:
        """Returns the best time, as other work can only add to one; or 0 if there is none."""
        return min(self.step_seconds, default=0.0)

    @property
    def parts(self) -> str:
        parts = {"arguments": self.arguments, "results": self.results, "scratch": self.scratch}
        return ", ".join(f"{name} {in_bytes(size)}" for name, size in parts.items())

    @property
    def traffic(self) -> str:
        """Sums up the collectives by kind."""
        kinds = dict.fromkeys(each.kind for each in self.collectives)
        groups = {kind: [each for each in self.collectives if each.kind == kind] for kind in kinds}
        sums = (
            f"{count(sum(x.number for x in own), kind)} of {in_bytes(sum(x.size for x in own))}"
            for kind, own in groups.items()
        )
        return ", ".join(sums) or "no collective"


@dataclass(frozen=True)
class CostChange:
    """One program's figures in two reports."""

    id: str
    old: Cost
    new: Cost


def in_bytes(size: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):,.1f} {unit}"
    return f"{size} B"


def in_seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
