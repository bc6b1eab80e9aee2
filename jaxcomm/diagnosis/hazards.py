"""Parts on which work is known to hang or crash, so that no later check waits for them again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxcomm.core.task import Devices, Task
from jaxcomm.diagnosis.blame import Charge
from jaxcomm.diagnosis.observations import DEAD_CARD, Sighting, grouped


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
