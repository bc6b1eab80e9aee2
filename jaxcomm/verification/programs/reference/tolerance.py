"""Bounds on how far rounding alone can move a result from the right values."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcomm.core.events import NotTested
from jaxcomm.core.text import some
from jaxcomm.core.wire import Emit
from jaxcomm.device.compat import primitives
from jaxcomm.device.compat.internals import Jaxpr
from jaxcomm.models.problem import Array
from jaxcomm.verification.programs.reference import cost, noise
from jaxcomm.verification.programs.reference.reruns import RERUNS, RERUNS_AT_ONCE, Reference
from jaxcomm.verification.programs.reference.spread import (
    Spread,
    distance,
    is_inexact,
    median_share,
    sizes,
)
from jaxcomm.verification.programs.tracing import jaxprs

MARGIN = 2.0
ROUGHNESS = 4.0
# The fraction of a leaf's elements that may need the rougher reruns to explain them.
OUTLIERS = 0.02
# From this many elements in the result, running the reruns costs more than compiling them.
LARGE = 1 << 20
# From 8 reruns to 32, the furthest normal draw grows by 1.3 on average, and seldom by more than:
_GROWTH = 2.0
# The CPU runs a program about ten times. This keeps that under a minute at 50 GFLOP/s.
_MOST_FLOP_ON_THE_CPU = 250e9
_COPIES_ON_THE_CPU = 4  # it holds half precision in float32, and a rerun has jittered copies


class Tolerance:
    """Bounds for the same operations summed in another order. Noise is measured only on demand.

    A bound only grows with reruns, so those of a large program stop once they explain its values.
    """

    def __init__(self, reference: Reference, values: list[Array]) -> None:
        self.reference, self.values = reference, values
        self._rounds = noise.can_round(reference.program.jaxpr)
        self._reruns = 0
        self._is_final = not self._rounds

    def bounds(self, leaf: int, index: Any = ...) -> Array:
        """Returns each element's bound from the reruns done so far."""
        return np.asarray(MARGIN * self._spread.leaves[leaf][index])

    def final_bounds(self, leaf: int) -> Array:
        while self._widen():
            pass
        return self.bounds(leaf)

    def sensitivity(self, leaf: int) -> float:
        """Returns the relative error that most elements would show, estimated if reruns remain."""
        while self._reruns < RERUNS_AT_ONCE and self._widen():
            pass
        share = median_share(self.bounds(leaf), self.values[leaf])
        if self._is_final:
            return share
        return _GROWTH * share + (1 + MARGIN) * MARGIN * self._usual_drifts[leaf]

    def wrong(self, leaf: int, index: Any, values: Array) -> Array:
        """Marks the `values`, from one part of a leaf, that rounding cannot explain."""
        off = distance(values, self.values[leaf][index])
        beyond = self._beyond(leaf, index, off)
        if self._rounds and 0 < beyond.sum() <= max(OUTLIERS * beyond.size, 1):
            return np.asarray(beyond & (off > MARGIN * self._rough_spread.leaves[leaf][index]))
        return beyond

    def accepts(self, outputs: Sequence[Array]) -> bool:
        return not any(self.wrong(leaf, ..., values).any() for leaf, values in enumerate(outputs))

    def _beyond(self, leaf: int, index: Any, off: Array) -> Array:
        while (beyond := np.asarray(off > self.bounds(leaf, index))).any() and self._widen():
            pass
        return beyond

    @functools.cached_property
    def _spread(self) -> Spread:
        return Spread(self.values)

    @functools.cached_property
    def _rough_spread(self) -> Spread:
        return Spread.over(self.reference.jittered(ROUGHNESS), self.values)

    @functools.cached_property
    def _usual_drifts(self) -> list[float]:
        return [median_share(*each) for each in zip(self._drift(), self.values, strict=True)]

    def _drift(self) -> Iterator[Array]:
        """Yields each leaf's drift from the float64 rerun in turn, as memory use peaks here."""
        widened = self.reference.widened()
        for value in self.values:
            yield Spread.over([[widened.pop(0)]] if widened else [], [value]).leaves[0]

    def _widen(self) -> bool:
        """Widens the bounds with more reruns. Returns False if there were none left."""
        if self._is_final:
            return False
        is_large = sum(value.size for value in self.values) >= LARGE
        due = range(self._reruns, self._reruns + 1 if is_large else RERUNS)
        for outputs in self.reference.jittered(1.0, numbers=due):
            self._spread.add(outputs, self.values)
        self._reruns, self._is_final = due.stop, due.stop == RERUNS
        if self._is_final:
            leaves = zip(self._spread.leaves, self._drift(), self.values, strict=True)
            for spread, drift, value in leaves:
                # The sharded sums drift as far, though not at the same elements.
                spread += drift + MARGIN * median_share(drift, value) * sizes(value) * is_inexact(
                    value
                )
        return True


class LooseTolerance(Tolerance):
    """Bounds for the same formula by other operations: simplified, fused, or from another library.

    Whole numbers may then round, equal values diverge, and an overflow vanish. The reruns are
    compared with their own program without noise, so a bug in that cannot widen the bounds. They
    stop once they explain a value.
    """

    def __init__(self, reference: Reference, values: list[Array]) -> None:
        super().__init__(reference, values)
        self._spreads: list[Spread] = []

    def bounds(self, leaf: int, index: Any = ...) -> Array:
        # Some devices flush subnormal numbers to zero.
        value = self.values[leaf]
        bounds = np.full(np.shape(value[index]), _least_normal(value), np.float32)
        for spread in self._spreads:
            with np.errstate(over="ignore"):
                bounds = np.maximum(bounds, self._margin * spread.leaves[leaf][index])
            if leaf in spread.overflows:
                bounds = np.where(spread.overflows[leaf][index], np.inf, bounds)
        return np.asarray(bounds)

    def sensitivity(self, leaf: int) -> float:
        return median_share(self.final_bounds(leaf), self.values[leaf])

    def wrong(self, leaf: int, index: Any, values: Array) -> Array:
        right = self.values[leaf][index]
        return self._beyond(leaf, index, np.where(np.isfinite(right), distance(values, right), 0))

    @functools.cached_property
    def _margin(self) -> float:
        return MARGIN * noise.drift_of_long_sums(self.reference.program.jaxpr)

    def _widen(self) -> bool:
        if self._is_final:
            return False
        rougher, first = divmod(self._reruns, RERUNS // 2)
        due, roughness = range(first, first + RERUNS_AT_ONCE), ROUGHNESS if rougher else 1.0
        reference = self.reference
        self._spreads.append(
            reference.free_spread(roughness, due) if self._reruns else reference.usual_spread
        )
        self._reruns += RERUNS_AT_ONCE
        self._is_final = self._reruns == RERUNS
        return True


def _least_normal(values: Array) -> float:
    wide = is_inexact(values) and values.dtype.itemsize == 4
    return float(np.finfo(np.float32).tiny) if wide else 0.0


def tolerance_on_cpu(reference: Reference, emit: Emit) -> LooseTolerance | None:
    """Builds the CPU's tolerance, if possible. Its noise is measured there, away from bad cards."""
    jaxpr = reference.program.jaxpr
    free = {site.name for site in jaxprs.sites(jaxpr)} & primitives.UP_TO_THE_BACKEND
    free |= {"rbg keys" for aval in jaxprs.types_in(jaxpr) if "rbg" in str(aval.dtype)}
    if free:
        emit(NotTested(f"against the CPU, whose answers to {some(sorted(free))} may differ"))
        return None
    if excess := _beyond_the_cpus_budget(jaxpr):
        emit(NotTested(f"against the CPU, as that would take {excess}"))
        return None
    with NotTested.if_refused("against the CPU", emit):
        on_cpu = reference.variant(reference.program, jax.local_devices(backend="cpu")[0])
        return LooseTolerance(on_cpu, on_cpu.op_by_op()[0])
    return None


def _beyond_the_cpus_budget(jaxpr: Jaxpr) -> str:
    if (work := cost.flop(jaxpr)) > _MOST_FLOP_ON_THE_CPU:
        return f"{work / 1e9:,.0f} GFLOP a run, of at most {_MOST_FLOP_ON_THE_CPU / 1e9:g}"
    needed, free = _COPIES_ON_THE_CPU * cost.peak_bytes(jaxpr), cost.free_on_the_host()
    if free is not None and needed > free:
        return f"about {needed >> 20:,} MiB of the host, which has {free >> 20:,} MiB free"
    return ""


def depends_on_order(jaxpr: Jaxpr) -> bool:
    """Returns whether repeated indices or ties could make two correct backends differ."""
    return any(
        (site.name == "scatter" and not site.equation.params["unique_indices"])
        or (site.name == "sort" and not site.equation.params["is_stable"])
        for site in jaxprs.sites(jaxpr)
        if site.equation.invars[1:]
    )
