"""The values on one device, and how far from them rounding alone can lead."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcomm.core.events import Phase, PhaseKind
from jaxcomm.device import compat
from jaxcomm.device.supervisor_link import Emit
from jaxcomm.models.problem import Array
from jaxcomm.verification.programs.interpreter import OneDevice
from jaxcomm.verification.programs.noise import Jittered, Widened

# Computes a list of arrays from the inputs, with the interpreter that it is given.
Replay = Callable[[OneDevice, Sequence[Any]], list[Any]]

RERUNS = 32
MARGIN = 2.0
ROUGHNESS = 4.0
# The share of a leaf's elements that may need the rougher reruns to explain them.
OUTLIERS = 0.02


class Reference:
    """Each of its three programs is compiled when it is first needed."""

    def __init__(self, replay: Replay, emit: Emit) -> None:
        self._emit = emit
        self._compiled: dict[str, Any] = {}
        self._programs: dict[str, Callable[..., list[Any]]] = {
            "the function": lambda *inputs: replay(OneDevice(), inputs),
            "the float64 rerun": lambda *inputs: replay(Widened(), inputs),
            "the jittered rerun": lambda seed, roughness, *inputs: replay(
                Jittered(seed, roughness), inputs
            ),
        }

    def values(self, inputs: Sequence[Any]) -> list[Array]:
        return self._run("the function", inputs)

    def widened(self, inputs: Sequence[Any]) -> list[Array] | None:
        """None where some operation has no float64 form."""
        typed = [jax.numpy.asarray(v) if np.isscalar(v) else _canonical(v) for v in inputs]
        with contextlib.suppress(Exception), compat.with_float64():
            return self._run("the float64 rerun", [np.asarray(value) for value in typed])
        return None

    def jittered(self, inputs: Sequence[Any], roughness: float) -> Iterator[list[Array]]:
        seeds = np.random.default_rng(int(roughness)).integers(2**32, size=RERUNS, dtype=np.uint32)
        for seed in seeds:
            yield self._run("the jittered rerun", [seed, np.float32(roughness), *inputs])

    def _run(self, name: str, inputs: Sequence[Any]) -> list[Array]:
        with compat.without_mesh(), jax.debug_nans(False), jax.debug_infs(False):
            if name not in self._compiled:
                self._phase(f"compile {name}", "compile")
                lowered = jax.jit(self._programs[name]).lower(*inputs)
                # Only the program that runs many times is worth optimising.
                effort: compat.Effort = "full" if name == "the jittered rerun" else "least"
                self._compiled[name] = compat.compiled(lowered, effort)
            self._phase(f"run {name}", "host")
            return [np.asarray(output) for output in self._compiled[name](*inputs)]

    def _phase(self, name: str, kind: PhaseKind) -> None:
        self._emit(Phase(f"{name} on one device", kind))


class Tolerance:
    """Judges values against the reference's. It measures the noise only when they differ."""

    def __init__(self, reference: Reference, inputs: Sequence[Any]) -> None:
        self._reference, self._inputs = reference, inputs
        self.values = reference.values(inputs)

    @functools.cached_property
    def bounds(self) -> list[Array]:
        """For each element of each leaf."""
        widened = self._reference.widened(self._inputs)
        reruns = self._reference.jittered(self._inputs, 1.0)
        bounds = self._device_plan(reruns)
        for n, drift in enumerate(self._device_plan([widened]) if widened else ()):
            # The sharded sums drift as far, though not at the same elements.
            size = np.abs(as_number(self.values[n]))
            with np.errstate(all="ignore"):
                shares = (drift / size)[(size > 0) & np.isfinite(size)]
                usual = np.median(shares) * np.nan_to_num(size, posinf=0) if shares.size else 0
            bounds[n] = bounds[n] + drift + MARGIN * usual * is_inexact(self.values[n])
        return bounds

    @functools.cached_property
    def _rough_bounds(self) -> list[Array]:
        return self._device_plan(self._reference.jittered(self._inputs, ROUGHNESS))

    def wrong(self, leaf: int, index: Any, values: Array) -> Array:
        """Which of these values, from one part of a leaf, rounding cannot explain."""
        off = distance(values, self.values[leaf][index])
        if not off.any():
            return np.asarray(off > 0)
        beyond = np.asarray(off > self.bounds[leaf][index])
        if 0 < beyond.sum() <= max(OUTLIERS * beyond.size, 1):
            return np.asarray(beyond & (off > self._rough_bounds[leaf][index]))
        return beyond

    def _device_plan(self, reruns: Iterator[list[Array]] | list[list[Array]]) -> list[Array]:
        device_plan = [np.zeros(value.shape, np.float32) for value in self.values]
        for outputs in reruns:
            for n, (output, value) in enumerate(zip(outputs, self.values, strict=True)):
                off = distance(output, value)
                # A rerun that overflows must not excuse every value.
                device_plan[n] = np.maximum(
                    device_plan[n], MARGIN * np.where(np.isfinite(off), off, 0)
                )
        return device_plan


def is_inexact(values: Array) -> bool:
    return bool(jax.numpy.issubdtype(values.dtype, jax.numpy.inexact))


def as_number(values: Array) -> Array:
    """In a type that NumPy can compute with."""
    return values if values.dtype.kind == "c" else values.astype(np.float64)


def distance(values: Array, right: Array) -> Array:
    """Infinite where only one of the two is a NaN."""
    if not is_inexact(right):
        gap = np.abs(as_number(values) - as_number(right))
        return np.where(values == right, 0, np.maximum(gap, 1))
    values, right = as_number(values), as_number(right)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(values - right), nan=np.inf, posinf=np.inf)
    return np.where((values == right) | (np.isnan(values) & np.isnan(right)), 0, gap)


def _canonical(array: Array) -> Array:
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
