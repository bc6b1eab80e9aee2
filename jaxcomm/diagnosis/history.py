"""The trials of a run so far, and what follows from them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxcomm.core.task import Devices, Groups, Task
from jaxcomm.core.trial import Breakdown, Trial
from jaxcomm.diagnosis import mixed
from jaxcomm.diagnosis.advice import Treatment
from jaxcomm.diagnosis.blame import Charge, blame
from jaxcomm.diagnosis.observations import DEAD_CARD, Sighting, grouped, sightings_of


@dataclass(frozen=True)
class Hazards:
    parts: frozenset[Devices]
    passed: frozenset[tuple[str, Devices]]  # checks that a part got through all the same

    def in_the_way(self, task: Task) -> list[Devices]:
        held = set(task.devices)
        return sorted(
            part
            for part in self.parts
            if held >= set(part) and (task.check, part) not in self.passed
        )


class Case:
    def __init__(self, device_count: int, capabilities: Groups = ()) -> None:
        self.trials: list[Trial] = []
        self.sightings: list[Sighting] = []
        # How XLA refused a mesh of mixed models. That is expected, and no part is to blame.
        self.refusal: Breakdown | None = None
        self.avoided: list[Task] = []  # planned, and left out for a known hang or crash
        self.treatments: dict[Charge, Treatment] = {}
        self._device_count, self._capabilities = device_count, capabilities
        self._charges: list[Charge] | None = None

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if mixed.is_refusal(trial):
            self.refusal = self.refusal or trial.breakdowns[0]
        else:
            self.sightings += sightings_of(trial)
            self._charges = None

    def charges(self) -> list[Charge]:
        if self._charges is None:
            self._charges = blame(self.sightings, self._device_count, alike=self._capabilities)
        return self._charges

    def tries(self, failure: Sighting) -> tuple[int, int]:
        """How often the same devices failed at the same work, and how often they tried it."""
        same = [s for s in self.sightings if (s.work, s.part) == (failure.work, failure.part)]
        return sum(bool(sighting.cause) for sighting in same), len(same)

    def is_intermittent(self, failure: Sighting) -> bool:
        failed, tried = self.tries(failure)
        return failed < tried

    def hazards(self) -> Hazards:
        return hazards(self.charges(), self.sightings)


def hazards(charges: Iterable[Charge], sightings: Sequence[Sighting]) -> Hazards:
    parts: set[Devices] = set()
    for charge in charges:
        if charge.cause in ("hang", "crash", *DEAD_CARD):
            parts.update(charge.culprits)
            if not charge.is_settled:
                parts.update(_recurring(charge.failures))
    passed = {(s.task.check, s.part) for s in sightings if not s.cause and s.part in parts}
    return Hazards(frozenset(parts), frozenset(passed))


def _recurring(failures: Iterable[Sighting]) -> Iterator[Devices]:
    """Parts that stalled in a probe of a pair, or in two different checks."""
    for part, seen in grouped(failures, lambda failure: failure.part).items():
        probed = len(part) == 2 and any(failure.task.purpose == "probe" for failure in seen)
        if probed or len({failure.task.check for failure in seen}) > 1:
            yield part
