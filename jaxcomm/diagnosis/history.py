"""The trials of a run so far, and what follows from them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxcomm.core import causes
from jaxcomm.core.events import Breakdown, Trial
from jaxcomm.core.task import Devices, Groups, Task
from jaxcomm.diagnosis import mixed
from jaxcomm.diagnosis.advice import CureAttempt
from jaxcomm.diagnosis.blame import Attribution, blame
from jaxcomm.diagnosis.observations import Observation, grouped, observations_of


@dataclass(frozen=True)
class Hazards:
    """Devices and links that are known to hang or crash, and which later tasks avoid."""

    parts: frozenset[Devices]
    passed: frozenset[tuple[str, Devices]]  # checks that passed on a part despite that

    def in_the_way(self, task: Task) -> list[Devices]:
        held = set(task.devices)
        return sorted(
            part
            for part in self.parts
            if held >= set(part) and (task.check, part) not in self.passed
        )


class TrialHistory:
    def __init__(self, device_count: int, capabilities: Groups = ()) -> None:
        self.trials: list[Trial] = []
        self.observations: list[Observation] = []
        # How XLA refused a mesh of mixed models. That is expected, and no part is to blame.
        self.refusal: Breakdown | None = None
        self.avoided: list[Task] = []  # planned, and left out for a known hang or crash
        self.cure_attempts: dict[Attribution, CureAttempt] = {}
        self._device_count, self._capabilities = device_count, capabilities
        self._attributions: list[Attribution] | None = None

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if mixed.is_refusal(trial):
            self.refusal = self.refusal or trial.breakdowns[0]
        else:
            self.observations += observations_of(trial)
            self._attributions = None

    def attributions(self) -> list[Attribution]:
        if self._attributions is None:
            self._attributions = blame(
                self.observations, self._device_count, alike=self._capabilities
            )
        return self._attributions

    def tries(self, failure: Observation) -> tuple[int, int]:
        """Returns how often the same devices failed at the same work, and how often they tried."""
        like = (failure.work, failure.part, failure.task.taken)
        same = [s for s in self.observations if (s.work, s.part, s.task.taken) == like]
        return sum(bool(observation.cause) for observation in same), len(same)

    def tries_without(self, part: Devices, failure: Observation) -> tuple[int, int]:
        """Returns the failures and tries of the same work, on devices that exclude this part."""
        same = [s for s in self.observations if s.work == failure.work and set(part) - set(s.part)]
        return sum(bool(observation.cause) for observation in same), len(same)

    def is_intermittent(self, failure: Observation) -> bool:
        failed, tried = self.tries(failure)
        return failed < tried

    def hazards(self) -> Hazards:
        return hazards(self.attributions(), self.observations)


def hazards(attributions: Iterable[Attribution], observations: Sequence[Observation]) -> Hazards:
    parts: set[Devices] = set()
    for attribution in attributions:
        cause = causes.of(attribution.cause)
        if cause.loses_the_worker or cause.dead_card:
            parts.update(attribution.culprits)
            if not attribution.is_settled:
                parts.update(_recurring(attribution.failures))
    passed = {(s.task.check, s.part) for s in observations if not s.cause and s.part in parts}
    return Hazards(frozenset(parts), frozenset(passed))


def _recurring(failures: Iterable[Observation]) -> Iterator[Devices]:
    """Yields the parts that stalled in a probe of a pair, or in two different checks."""
    for part, seen in grouped(failures, lambda failure: failure.part).items():
        probed = len(part) == 2 and any(failure.task.purpose == "probe" for failure in seen)
        if probed or len({failure.task.check for failure in seen}) > 1:
            yield part
