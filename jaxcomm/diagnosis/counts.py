"""Tests whether intermittent failures fall on one part more often than luck would explain."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from jaxcomm.core.task import Devices
from jaxcomm.diagnosis.observations import Observation, Work

# The p-value at or below which the counts decide.
DECIDED = 0.001

Choice = Callable[[Devices], bool]


class Counts:
    """How often each part tried each piece of work, and how often it failed."""

    def __init__(self, passes: Iterable[Observation], failures: Iterable[Observation]) -> None:
        self._failed = Counter((each.work, each.part) for each in failures)
        self._tried = self._failed + Counter((each.work, each.part) for each in passes)

    def chance(self, accused: Choice, controls: Choice) -> float:
        """Returns the p-value of no control failing, if controls fail as readily as the accused.

        This is Fisher's exact test, applied to each piece of work separately. If a control has
        failed, the result is 1.
        """
        if _by_work(self._failed, controls):
            return 1.0
        own, others = _by_work(self._tried, accused), _by_work(self._tried, controls)
        return math.prod(
            math.comb(own[work], failed) / math.comb(own[work] + others[work], failed)
            for work, failed in _by_work(self._failed, accused).items()
        )

    def chance_of_device(self, device: int) -> float:
        """Returns the p-value for pairs that include the device, against pairs that do not."""
        return self.chance(
            lambda part: len(part) == 2 and device in part,
            lambda part: len(part) == 2 and device not in part,
        )

    def chance_of_link(self, pair: Devices) -> float:
        """Returns the larger p-value for the pair, against each end working without the other."""

        def against(end: int) -> float:
            return self.chance(pair.__eq__, lambda part: end in part and part != pair)

        return max(map(against, pair))

    def chance_of_sole_link(self, pair: Devices) -> float:
        """Returns the p-value for the only link. Its control is all that an end did alone."""
        failed, tried = (_by_work(each, pair.__eq__) for each in (self._failed, self._tried))
        own = sum(tried[work] for work in failed)
        alone = min(_by_work(self._tried, (end,).__eq__).total() for end in pair)
        return math.comb(own, failed.total()) / math.comb(own + alone, failed.total())


def _by_work(counts: Counter[tuple[Work, Devices]], chosen: Choice) -> Counter[Work]:
    totals: Counter[Work] = Counter()
    for (work, part), count in counts.items():
        if chosen(part):
            totals[work] += count
    return totals
