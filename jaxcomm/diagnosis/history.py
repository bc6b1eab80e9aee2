"""The trials of a run so far, and what follows from them."""

from jaxcomm.core.task import Groups, Task
from jaxcomm.core.trial import Breakdown, Trial
from jaxcomm.diagnosis import mixed
from jaxcomm.diagnosis.advice import Treatment
from jaxcomm.diagnosis.blame import Charge, blame
from jaxcomm.diagnosis.hazards import Hazards, hazards
from jaxcomm.diagnosis.observations import Sighting, sightings_of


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
