"""The unit of work: one check on some devices."""

from dataclasses import dataclass
from typing import Literal

from jaxcomm.core.platforms import Platform

Level = Literal["quick", "full"]
# Devices are always named by their position in the run's list of devices.
Devices = tuple[int, ...]
Link = tuple[int, int]
Groups = tuple[Devices, ...]
Purpose = Literal[
    "check",  # planned; only these decide the status of a check
    "narrowed",  # a check again, without the parts known to be bad
    "probe",  # an experiment to find the culprit of a failure
    "cure",  # an experiment with a remedy; it does not count towards blame
]
# Changes to a worker's environment: a variable and its new value, or None to unset it.
EnvOverrides = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True)
class Timing:
    """What jaxcomm bandwidth measures. Sizes are in bytes; None leaves one to the platform."""

    smallest: int | None = None
    largest: int | None = None
    factor: int = 8
    iterations: int = 20
    warmup: int = 1

    def sizes(self, platform: Platform) -> list[int]:
        largest = self.largest or max(platform.timed_bytes, self.smallest or 0)
        sizes = [self.smallest or min(1 << 10, largest)]
        while sizes[-1] * self.factor <= largest:
            sizes.append(sizes[-1] * self.factor)
        return sizes


@dataclass(frozen=True)
class Task:
    """One check on particular devices, whether planned or an experiment."""

    check: str
    groups: Groups  # devices in mesh order, with a group for each pipeline stage or process
    seed: int = 0
    level: Level = "quick"
    purpose: Purpose = "check"
    timing: Timing | None = None
    changes: EnvOverrides = ()
    split: bool = False  # each group gets a process, as their compute capabilities differ
    repeat: bool = False  # one of a series of experiments, which one worker serves
    seconds: float = 0.0  # of a burn
    # The checks of a burn, or the comparisons that an experiment repeats.
    parts: tuple[str, ...] = ()
    taken: int = 0  # bytes; an experiment on memory fills each card at least this far

    @property
    def devices(self) -> Devices:
        return tuple(device for group in self.groups for device in group)

    def includes(self, part: str) -> bool:
        return not self.parts or part in self.parts


def link(a: int, b: int) -> Link:
    return (a, b) if a < b else (b, a)
