"""The one rule for whether replicas agree."""

from typing import NamedTuple


class Leeway(NamedTuple):
    """How far apart two replicas of floating-point values may be. Integers have no leeway."""

    overall: float  # as a fraction of their norm
    anywhere: float  # as a fraction of their largest element

    def allows(self, overall: float, anywhere: float = 0.0) -> bool:
        return any(self) and overall <= self.overall and anywhere <= self.anywhere


# They must be identical where they come from one collective, or from sums in one order.
NONE = Leeway(0.0, 0.0)
# Two lanes of one kernel, or two cards that update one replicated state, may round differently.
LAST_BITS = Leeway(2.0**-22, 1e-4)
# On GPUs, atomic additions let each replica add up its terms in an order of its own.
ORDER_OF_SUMS = Leeway(0.01, 0.01)
