"""Keeps a program's values with their rounding noise, for comparison with a later run."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcomm.core.errors import optional
from jaxcomm.core.events import Facts, Phase
from jaxcomm.core.values import IN_FLOAT32
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat, sketch
from jaxcomm.device.compat import primitives
from jaxcomm.device.shards import joined
from jaxcomm.models.problem import Array
from jaxcomm.verification.programs import sharded
from jaxcomm.verification.programs.reference import noise
from jaxcomm.verification.programs.reference.reruns import Reference
from jaxcomm.verification.programs.reference.spread import is_inexact
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.program import Program

# Fractions of a leaf's root mean square, per step so far, for a program that cannot be rerun.
_GUESSED_NOISE, _GUESSED_IN_HALF_PRECISION = 1e-4, 1e-2
_INPUT_EPSILONS = 16  # whatever computed an input may have rounded it differently


class Keeper:
    """Keeps the values of one run. `carried` maps the digests of earlier results to their noise.

    An input that is one of those results needs no sketch of its own, and passes its noise on.
    """

    def __init__(
        self, emit: Emit, step: int = 0, order: int = 0, carried: dict[str, Array] | None = None
    ) -> None:
        self._emit, self._carried = emit, carried or {}
        self._place = {"step": step, "order": order}
        self._of_inputs: list[Array | None] = []
        self.noise: dict[str, Array] = {}  # of this run's results, by digest
        self.inherited: dict[str, int] = {}  # bytes of the inputs found in `carried`, by digest

    def keep_input(self, name: str, value: Any) -> None:
        """Keeps one input. It must be called for every input, in order."""
        values = np.asarray(value)
        digest = sketch.digest(values) if self._carried else ""
        if (carried := self._carried.get(digest)) is not None:
            self.inherited[digest] = values.nbytes
        known = carried is not None and carried.size in (1, values.size) and is_inexact(values)
        self._of_inputs.append(carried if known else None)
        if values.size and not known:
            spread = _epsilon(values) * abs(values) if is_inexact(values) else 0.0
            self._emit(sketch.of_the_user(name, values, spread, is_input=True, **self._place))

    def keep_inputs(self, program: Program, inputs: Sequence[Any]) -> None:
        self._emit(_facts_of(program))
        for name, value in zip(program.input_names, inputs, strict=True):
            self.keep_input(name, value)

    def keep(self, reference: Reference, outputs: Sequence[Any], is_twin: bool = False) -> None:
        """Keeps the outputs. `reference` has this run's inputs, and may be the float32 twin."""
        program = reference.program
        spreads = None
        with optional():  # a callback may refuse jittered values
            spreads = self._spreads(reference)
        if spreads is None:
            for name, output in zip(program.names, outputs, strict=True) if not is_twin else ():
                self.keep_unmeasured(name, whole(output), coarse=True)
            return
        self._emit(Phase("keep the values", "host"))
        # Two releases may add up a long sum in ways that drift apart.
        drift = math.sqrt(noise.drift_of_long_sums(program.jaxpr)) if spreads else 1.0
        for n, (name, output) in enumerate(zip(program.names, outputs, strict=True)):
            if output.size:
                spread, name = spreads[n] if spreads else np.zeros(()), name + IN_FLOAT32 * is_twin
                leaf = sketch.of_the_user(name, whole(output), spread * drift, **self._place)
                self._emit(leaf)
                self.noise |= {leaf.digest: spread} if self._place["step"] and not is_twin else {}

    def keep_unmeasured(self, name: str, values: Array, coarse: bool) -> None:
        if values.size:
            share = _GUESSED_IN_HALF_PRECISION if coarse else _GUESSED_NOISE
            sizes = np.nan_to_num(abs(values).astype(np.float32), posinf=0)
            typical = np.linalg.norm(sizes) / math.sqrt(values.size)
            spread = np.asarray(share * max(self._place["step"], 1) * typical)
            leaf = sketch.of_the_user(name, values, spread, measured=False, **self._place)
            self._emit(leaf)
            self.noise[leaf.digest] = spread

    def _spreads(self, reference: Reference) -> list[Array]:
        """Returns how far each element moves in jittered reruns, or [] if nothing can round."""
        if not noise.can_round(reference.program.jaxpr):
            return []
        if all(spread is None for spread in self._of_inputs):
            return reference.usual_spread.leaves
        return reference.free_spread(inputs=self._moved(reference.program.inputs)).leaves

    def _moved(self, inputs: Sequence[Any]) -> Iterator[list[Any]]:
        random = np.random.default_rng(0)

        def moved(value: Any, spread: Array | None) -> Any:
            if spread is None or not isinstance(value, np.ndarray):
                return value
            step = (2 * random.random(value.size, np.float32) - 1) * spread.ravel()
            # A variance must stay positive.
            result = value + step.reshape(value.shape)
            result = abs(result) if value.dtype.kind != "c" and (value >= 0).all() else result
            return np.asarray(result).astype(value.dtype)

        while True:
            yield list(itertools.starmap(moved, zip(inputs, self._of_inputs, strict=True)))


def keep_exact(program: Program, outputs: Sequence[Any], emit: Emit) -> None:
    """Keeps the outputs of a program that cannot round and whose source fixes its inputs."""
    if (facts := _facts_of(program)).draws_random_numbers:
        emit(facts)
    for name, output in zip(program.names, outputs, strict=True):
        if output.size:
            emit(sketch.kept(name, whole(output)))


def _facts_of(program: Program) -> Facts:
    draws = any(primitives.is_random(site.name) for site in jaxprs.sites(program.jaxpr))
    return Facts(settings=compat.settings_that_change_values(), draws_random_numbers=draws)


def whole(output: Any) -> Array:
    """Assembles as much of an array as this process holds."""
    return joined(sharded.shards_of(output))


def _epsilon(values: Array) -> float:
    kind = jnp.finfo(values.dtype)
    return float(kind.eps) * (_INPUT_EPSILONS if kind.bits >= 32 else 1)
