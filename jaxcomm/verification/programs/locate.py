"""Finds the first operation whose sharded value diverges, by returning every value on the way."""

import linecache
import math
import os
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

import jaxcomm
from jaxcomm.core.events import Divergence, Phase
from jaxcomm.core.text import clip
from jaxcomm.device import compat
from jaxcomm.device.compat import Equation, Jaxpr
from jaxcomm.device.supervisor_link import Emit
from jaxcomm.verification.programs import interpreter
from jaxcomm.verification.programs.reference import Reference, Tolerance
from jaxcomm.verification.programs.traced import TracedFunction, plain

_MOST_ELEMENTS = 50_000_000
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")),
    os.path.dirname(os.path.dirname(jax.__file__)) + os.sep,
    os.path.dirname(jaxcomm.__file__) + os.sep,
)
_RANDOM_ADVICE = (
    "Random numbers depend on the sharding unless JAX_THREEFRY_PARTITIONABLE=1, the default "
    "from JAX 0.5."
)


@dataclass(frozen=True)
class _Probe:
    operation: str
    source: tuple[str, int] | None
    # For each scan around it: its place in the program, and whether it runs backwards.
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
        caller: tuple[str, int] | None = None,
        loops: tuple[tuple[int, bool], ...] = (),
    ) -> tuple[list[Any], list[Any]]:
        seen: list[Any] = []

        def apply(equation: Equation, operands: list[Any]) -> list[Any]:
            name, params = equation.primitive.name, equation.params
            source = _source(equation) or caller
            called = compat.called_jaxpr(equation)
            if called is not None and not _sets_shardings(equation):
                # JAX's own functions are traced once, so their lines may be another caller's.
                own = _Watch(self._apply)
                outputs, values = own.run(called, operands, source, loops)
                in_library = not _is_users(compat.definition_of(called))
                self.probes += [
                    _Probe(p.operation, source if in_library else p.source, p.loops)
                    for p in own.probes
                ]
            elif name == "scan" and params["length"]:
                inside, count = (*loops, (id(equation), params["reverse"])), len(self.probes)

                def body(values: list[Any]) -> tuple[list[Any], list[Any]]:
                    del self.probes[count:]  # scan may trace its body twice
                    return self.run(params["jaxpr"], values, source, inside)

                outputs, values = interpreter.scan(equation, operands, body)
            else:
                outputs = self._apply(equation, operands)
                values = [plain(output) for output in outputs if _has_values(output)]
                self.probes += [_Probe(name, source, loops)] * len(values)
            seen.extend(values)
            return outputs

        return interpreter.walk(jaxpr, inputs, apply), seen


def locate(traced: TracedFunction, is_wrong: Callable[[list[Any]], bool], emit: Emit) -> Divergence:
    """`is_wrong` judges the program's outputs."""
    watch = _Watch(lambda equation, inputs: compat.bind(equation, inputs, equation.params))
    emit(Phase("compile the function with every value watched", "compile"))
    placed = traced.placed()
    lowered = traced.lower_with_extras(lambda *inputs: watch.run(traced.jaxpr, inputs), placed)
    if sum(math.prod(value.shape) for value in lowered.out_info[1]) > _MOST_ELEMENTS:
        return Divergence(None, remark="Its values are too many to watch: try smaller arguments.")
    compiled = compat.compiled(lowered)
    emit(Phase("run the function with every value watched", "host"))
    with traced.context():
        outputs, seen = jax.block_until_ready(compiled(*placed))
    if not is_wrong(outputs):
        return Divergence(
            None,
            remark="Watching the intermediate values hides the bug: the result is then right. "
            "It lies in how the compiler combines operations.",
        )
    reference = Reference(lambda one, inputs: _Watch(one.apply).run(traced.jaxpr, inputs)[1], emit)
    tolerance = Tolerance(reference, traced.inputs)
    first = _first(watch.probes, lambda n: _wrong_elements(tolerance, n, seen[n]))
    if first is None:
        remark = "No intermediate value is off by more than its rounding noise."
        return Divergence(None, remark=remark)
    return _describe(watch.probes[first], seen[first])


def _first(probes: list[_Probe], wrong_elements: Callable[[int], Any]) -> int | None:
    """In time: inside a scan, an earlier turn comes before an earlier line."""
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
    for shard in compat.valid_shards(array):
        wrong[shard.index] |= tolerance.wrong(leaf, shard.index, np.asarray(shard.data))
    return wrong


def _describe(probe: _Probe, value: jax.Array) -> Divergence:
    copies: dict[str, set[bytes]] = {}
    for shard in value.addressable_shards:
        copies.setdefault(str(shard.index), set()).add(np.asarray(shard.data).tobytes())
    unreduced = probe.operation == "shard_map" and any(len(each) > 1 for each in copies.values())
    is_random = probe.operation.startswith(("random_", "threefry"))
    remark = _RANDOM_ADVICE if is_random and compat.random_bits_depend_on_sharding() else ""
    if probe.source is None:
        return Divergence(probe.operation, remark=remark, unreduced=unreduced)
    file, line = probe.source
    code = clip(linecache.getline(file, line).strip())
    return Divergence(probe.operation, f"{file}:{line}", code, remark, unreduced)


def _source(equation: Equation) -> tuple[str, int] | None:
    """The user's innermost line, among the calls that the traced function made."""
    for file, line in compat.frames_of(equation):
        if file == TracedFunction.flat.__code__.co_filename:
            break
        if _is_users(file):
            return file, line
    return None


def _is_users(place: str) -> bool:
    return bool(place) and not any(folder in place for folder in (*_LIBRARIES, "<frozen "))


def _sets_shardings(equation: Equation) -> bool:
    given = (*equation.params.get("in_shardings", ()), *equation.params.get("out_shardings", ()))
    return any(isinstance(each, Sharding) for each in given)


def _has_values(output: Any) -> bool:
    return hasattr(output, "dtype") and output.dtype != jax.dtypes.float0 and bool(output.size)
