"""Reduces trials to observations: these devices did this piece of work right, or did not.

If several ranks broke down, one is chosen to represent the trial. The first to print an error is
usually a victim.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from jaxcomm.core import catalog, causes
from jaxcomm.core.events import Breakdown, Comparison, Trial
from jaxcomm.core.task import Devices, Groups, Task
from jaxcomm.core.text import name_devices
from jaxcomm.engine import worker_logs

K = TypeVar("K")
# A check, the number of devices in its task, and the number that contributed to the result.
Work = tuple[str, int, int]
_CAUSE_BY_ENDING = {
    "hang": "hang",
    "stopped": "hang",
    "crash": "crash",
    "killed": "crash",
    "flood": "output-flood",
    "abandoned": "crash",
    "interrupted": "interrupted",
}
# JAX ends a healthy process with these words when a peer is gone.
_VICTIMS_WORDS = ("Terminating process because the JAX distributed service", "Coordination service")
_PEER_ERRORS = ("closed by peer", "reset by peer", "remote process exited", "Socket closed")


@dataclass(frozen=True, eq=False)
class Observation:
    """Some devices did one piece of work, right or wrong."""

    task: Task
    devices: Devices  # that did the work, in mesh order; empty where no device can be at fault
    cause: str | None = None  # None where the work was right
    evidence: Comparison | Breakdown | None = None
    physical: bool = False  # no bug in software would look like this
    taken: int = 0  # bytes of the fullest card's memory, in a trial with wrong values

    @cached_property
    def work(self) -> Work:
        """Returns a key that is equal for the same programs, so one can be the other's control."""
        apart = catalog.family_of(self.task.check) == "ordinal"  # each device works by itself
        name = self.task.check + " of what was taken" * bool(self.task.taken)
        return (name, 1 if apart else len(self.task.devices), len(self.devices))

    @property
    def attempt(self) -> tuple[str, Groups, Devices, int]:
        """Returns a key that is equal for the same work on the same devices in the same order."""
        return (self.task.check, self.task.groups, self.part, self.task.taken)

    @cached_property
    def part(self) -> Devices:
        return tuple(sorted(self.devices))

    @property
    def moved_data(self) -> bool:
        """Returns whether the wrong values were only stored or sent, and not computed."""
        return isinstance(self.evidence, Comparison) and self.evidence.method == "bitwise"

    @property
    def unordered(self) -> bool:
        """Returns whether the wrong values vanish when the host waits for each transfer."""
        return isinstance(self.evidence, Comparison) and self.evidence.unordered

    @property
    def wrong_devices(self) -> Devices:
        """Returns the devices that ended up with wrong values."""
        wrong = self.evidence.mismatches if isinstance(self.evidence, Comparison) else ()
        return tuple(sorted(mismatch.device for mismatch in wrong))


def cause_of(breakdown: Breakdown) -> str:
    if breakdown.cause in ("internal-error", "gpu-lost"):
        return breakdown.cause
    if breakdown.ending in ("raised", "crash", "hang"):
        exception = breakdown.detail if breakdown.ending == "raised" else ""
        if named := worker_logs.recognise(exception, breakdown.log):
            return named[0]
    if breakdown.ending != "raised":
        return _CAUSE_BY_ENDING[breakdown.ending]
    if breakdown.cause:
        return breakdown.cause
    # Outside XLA's own calls, only Python code of ours or of a library can have raised.
    in_xla = breakdown.phase.kind in ("start", "compile", "connect", "run")
    return "runtime-error" if in_xla else "internal-error"


def grouped(
    items: Iterable[Observation], key: Callable[[Observation], K]
) -> dict[K, list[Observation]]:
    groups: dict[K, list[Observation]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def observations_of(trial: Trial) -> Iterator[Observation]:
    """Yields each device set's first mismatch and any breakdown; passes only if nothing broke."""
    root = root_breakdown(trial)
    broken = [_of_breakdown(trial.task, root)] if root else []
    first_wrong: dict[Devices, Observation] = {}
    right: dict[Devices, Observation] = {}
    comparisons = trial.events_of(Comparison)
    taken = max((each.taken for each in comparisons), default=0)
    for comparison in sorted(comparisons, key=lambda each: not each.physical):
        part = tuple(sorted(comparison.devices))
        if comparison.mismatches:
            told = (comparison.devices, "wrong-result", comparison, comparison.physical, taken)
            first_wrong.setdefault(part, Observation(_as_far_as_wrong(trial), *told))
        else:
            right[part] = Observation(trial.task, comparison.devices)
    yield from first_wrong.values()
    yield from broken
    if not broken:
        yield from (observation for part, observation in right.items() if part not in first_wrong)


def _as_far_as_wrong(trial: Trial) -> Task:
    """Returns the task, without the parts that were right on every device."""
    check = catalog.BY_ID.get(trial.task.check)
    wrong = dict.fromkeys(each.what for each in trial.events_of(Comparison) if each.mismatches)
    return replace(trial.task, parts=tuple(wrong)) if check and check.in_parts else trial.task


def failures_in(trial: Trial) -> list[Observation]:
    return [observation for observation in observations_of(trial) if observation.cause]


def _of_breakdown(task: Task, breakdown: Breakdown) -> Observation:
    cause = cause_of(breakdown)
    # No device is to blame for a signal from outside, or for a failure while compiling, unless the
    # driver says so: XLA's autotuner runs kernels.
    on_devices = causes.of(cause).dead_card or (
        causes.of(cause).stall
        and breakdown.ending not in ("stopped", "killed")
        and breakdown.phase.kind in ("connect", "run")
    )
    return Observation(task, breakdown.phase.devices if on_devices else (), cause, breakdown)


def root_breakdown(trial: Trial) -> Breakdown | None:
    """Returns the breakdown that caused the trial's others, with each rank's role added."""
    broken = {n: o.breakdown for n, o in enumerate(trial.outcomes) if o.breakdown}
    if len(trial.outcomes) == 1 or not broken:
        return broken.get(0)
    least = min(map(_innocence, broken.values()))
    guilty = {rank: each for rank, each in broken.items() if _innocence(each) == least}
    first = next(iter(guilty.values()))
    involved = dict.fromkeys(device for each in guilty.values() for device in each.phase.devices)
    roles = [f"{_name(trial, rank)} {_role(each, rank in guilty)}" for rank, each in broken.items()]
    return replace(
        first,
        phase=replace(first.phase, devices=tuple(involved)),
        ranks=(_pattern(trial, guilty), *roles),
    )


def _innocence(breakdown: Breakdown) -> int:
    if breakdown.ending in ("killed", "stopped", "flood"):
        return 0
    if breakdown.ending == "crash":
        return 4 if any(words in breakdown.log for words in _VICTIMS_WORDS) else 1
    if breakdown.ending == "raised":
        return 4 if any(words in breakdown.detail for words in _PEER_ERRORS) else 2
    if breakdown.ending == "hang" and breakdown.phase.kind != "wait":
        return 3
    return 5 if breakdown.ending != "abandoned" else 6


def _pattern(trial: Trial, guilty: dict[int, Breakdown]) -> str:
    first = next(iter(guilty.values()))
    who = " and ".join(_name(trial, rank) for rank in list(guilty)[:4])
    if first.cause == "collective-mismatch":
        return "the ranks are in different operations"
    if first.ending in ("crash", "killed"):
        return f"{who} died"
    if first.ending != "hang":
        return f"{who} {'was stopped' if first.ending == 'stopped' else 'broke down'}"
    own = {device for rank in guilty for device in trial.task.groups[rank]}
    if any(not own.isdisjoint(b.phase.devices) and _spans_ranks(trial, b) for b in guilty.values()):
        return "the ranks all arrived at the operation, and it still hangs"
    return f"{who} never arrived"


def _spans_ranks(trial: Trial, breakdown: Breakdown) -> bool:
    return sum(not set(g).isdisjoint(breakdown.phase.devices) for g in trial.task.groups) > 1


def _name(trial: Trial, rank: int) -> str:
    return f"rank {rank} ({name_devices(trial.task.groups[rank])})"


def _role(breakdown: Breakdown, guilty: bool) -> str:
    return f"{'was' if guilty else 'is a victim; it was'} in phase '{breakdown.phase.name}'"
