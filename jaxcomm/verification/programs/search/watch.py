"""Finds the first operation whose sharded value differs from that on one device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxcomm.core.events import Operation, Phase
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat
from jaxcomm.device.compat import internals, primitives
from jaxcomm.device.compat.internals import Equation, Jaxpr
from jaxcomm.verification.events import Divergence
from jaxcomm.verification.programs import sharded
from jaxcomm.verification.programs.reference import interpreter
from jaxcomm.verification.programs.reference.tolerance import Tolerance
from jaxcomm.verification.programs.tracing.arguments import plain
from jaxcomm.verification.programs.tracing.jaxprs import Site

_MOST_ELEMENTS = 50_000_000
_RANDOM_ADVICE = (
    "Random numbers depend on the sharding unless JAX_THREEFRY_PARTITIONABLE=1, the default "
    "from JAX 0.5."
)


@dataclass(frozen=True)
class _Probe:
    operation: Operation
    # For each enclosing scan: the id of its equation, and whether it runs backwards.
    loops: tuple[tuple[int, bool], ...]


class _Watch:
    """Runs a jaxpr, and keeps what each operation returned."""

    def __init__(self, apply: interpreter.Apply) -> None:
        self._apply = apply
        self.probes: list[_Probe] = []

    def run(
        self,
        jaxpr: Jaxpr,
        inputs: Sequence[Any],
        parent: Site | None = None,
        loops: tuple[tuple[int, bool], ...] = (),
    ) -> tuple[list[Any], list[Any]]:
        seen: list[Any] = []

        def apply(equation: Equation, operands: list[Any]) -> list[Any]:
            site, params = Site(equation, parent), equation.params
            called = internals.called_jaxpr(equation)
            if called is not None and not _sets_shardings(equation):
                outputs, values = self.run(called, operands, site, loops)
            elif site.name == "scan" and params["length"]:
                inside, count = (*loops, (id(equation), params["reverse"])), len(self.probes)

                def body(values: list[Any]) -> tuple[list[Any], list[Any]]:
                    del self.probes[count:]  # scan may trace its body twice
                    return self.run(params["jaxpr"], values, site, inside)

                outputs, values = interpreter.scan(equation, operands, body)
            else:
                outputs = self._apply(equation, operands)
                pairs = zip(outputs, equation.outvars, strict=True)
                values = [plain(output) for output, each in pairs if _has_values(each.aval)]
                self.probes += [_Probe(site.operation, loops)] * len(values)
            seen.extend(values)
            return outputs

        return interpreter.walk(jaxpr, inputs, apply), seen


def first_divergence(of_the_result: Tolerance, unreduced: bool, emit: Emit) -> Divergence:
    program = of_the_result.reference.program

    def unknown(remark: str) -> Divergence:
        return Divergence(None, remark, unreduced)

    watch = _Watch(_as_traced)
    emit(Phase("compile the function with every value watched", "compile"))
    lowered = program.lower_variant(
        lambda *inputs: watch.run(program.jaxpr, inputs),
        program.placed(),
        out_shardings=(list(program.layout.outputs), None),
    )
    if sum(math.prod(value.shape) for value in lowered.out_info[1]) > _MOST_ELEMENTS:
        return unknown("Its values are too many to watch: try smaller arguments.")
    outputs, seen = sharded.run(program, compat.compiled(lowered), emit)
    if not sharded.wrong_leaves(program.names, of_the_result, outputs):
        return unknown(
            "Watching the intermediate values hides the bug: the result is then right. "
            "It lies in how the compiler combines operations."
        )
    reference = of_the_result.reference.variant(
        program, replay=lambda one, inputs: _Watch(one.apply).run(program.jaxpr, inputs)[1]
    )
    tolerance = Tolerance(reference, reference.quickly())
    first = _first(watch.probes, lambda n: _wrong_elements(tolerance, n, seen[n]))
    if first is None:
        return unknown("No intermediate value is off by more than its rounding noise.")
    operation = watch.probes[first].operation
    is_random = primitives.is_random(operation.name)
    remark = _RANDOM_ADVICE if is_random and compat.random_bits_depend_on_sharding() else ""
    return Divergence(operation, remark, unreduced)


def _as_traced(equation: Equation, inputs: list[Any]) -> list[Any]:
    with internals.context_of(equation):
        return internals.bind(equation, inputs, equation.params)


def _first(probes: list[_Probe], wrong_elements: Callable[[int], Any]) -> int | None:
    """Returns the first wrong probe in time: in a scan, iterations count before lines."""
    best: tuple[tuple[int, ...], int] | None = None
    for n, probe in enumerate(probes):
        if best and probe.loops[:1] != probes[best[1]].loops[:1]:
            break
        wrong = wrong_elements(n)
        if not wrong.any():
            continue
        if not probe.loops:
            return n
        turns = wrong.reshape(len(wrong), -1).any(axis=1)
        when = (int(np.argmax(turns[::-1] if probe.loops[0][1] else turns)), n)
        best = min(best, (when, n)) if best else (when, n)
    return best[1] if best else None


def _wrong_elements(tolerance: Tolerance, leaf: int, array: jax.Array) -> Any:
    wrong = np.zeros(array.shape, bool)
    for shard in internals.valid_shards(array):
        wrong[shard.index] |= tolerance.wrong(leaf, shard.index, np.asarray(shard.data))
    return wrong


def _sets_shardings(equation: Equation) -> bool:
    given = (*equation.params.get("in_shardings", ()), *equation.params.get("out_shardings", ()))
    return any(isinstance(each, Sharding) for each in given)


def _has_values(aval: Any) -> bool:
    """Returns whether a value can be read. An unreduced one is a sum that is not yet formed."""
    spec = getattr(getattr(aval, "sharding", None), "spec", None)
    is_array = hasattr(aval, "dtype") and aval.dtype != jax.dtypes.float0
    return is_array and bool(aval.size) and not (spec is not None and compat.unreduced_axes(spec))
