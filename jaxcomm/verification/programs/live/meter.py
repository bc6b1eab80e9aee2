"""Measures what the script's programs cost: as they run, or compiled for another GPU."""

import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcomm.core.costs import Cost
from jaxcomm.core.errors import optional
from jaxcomm.core.events import Facts, NotTested, Phase
from jaxcomm.core.text import first_line
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat
from jaxcomm.device.compat import internals
from jaxcomm.verification.events import Caveat, Observe, Ran
from jaxcomm.verification.programs.costs import measuring
from jaxcomm.verification.programs.live.calls import Call
from jaxcomm.verification.programs.live.state import ScriptState
from jaxcomm.verification.programs.tracing import layout
from jaxcomm.verification.programs.tracing.trace import VerifyRequest

_MOST_PROGRAMS = 20  # of one function
_MOST_TIMES = 20


class Meter:
    def __init__(self, settings: Observe, emit: Emit) -> None:
        self._settings, self._emit, self._has_seen_nan = settings, emit, False
        self._costs: dict[tuple[str, str], Cost] = {}  # by function and program
        self._sources: dict[tuple[str, str], dict[object, tuple[int, object]]] = defaultdict(dict)

    def take(self, call: Call, is_new: bool, devices: int, started: float, ended: float) -> None:
        """Takes a call that has run. It needed these seconds to start, and those in all."""
        if call.target.is_an_operation and self._settings.measures and not self._has_seen_nan:
            self._has_seen_nan = any(map(_holds_nan, jax.tree.leaves(call.result)))
            if self._has_seen_nan:
                self._emit(Facts(made_nan=True))
        wanted = self._settings.measures or self._settings.target
        if not wanted or call.target.is_an_operation or not (key := self._key(call, devices)):
            return
        if is_new and self._settings.measures and call.trace:
            self._emit(measuring.uses_of(call.trace.jaxpr))
        if self._settings.target:
            if not call.target.compiled:  # or it was taken when it was lowered
                self._for_the_target(call, key, has_run=True)
            return
        cost = self._costs.get(key, Cost(key[1], devices=devices, capacity=measuring.capacity()))
        if is_new:  # which may be the same program for other shardings
            cost = replace(cost, compile_seconds=max(started, cost.compile_seconds))
            self._emit(Phase("measure the program", "host"))
            with NotTested.if_refused("its memory", self._emit):
                cost = measuring.with_figures(cost, call.compiled() or _compiled_anew(call))
        elif len(cost.step_seconds) < _MOST_TIMES:
            cost = replace(cost, step_seconds=(*cost.step_seconds, round(ended, 7)))
        if cost != self._costs.get(key):
            self._costs[key] = cost
            self._emit(cost)

    def take_lowered(self, call: Call) -> None:
        if key := self._key(call, 0):
            self._for_the_target(call, key, has_run=False)

    def _for_the_target(self, call: Call, key: tuple[str, str], has_run: bool) -> None:
        from jaxcomm.verification.programs.costs import target

        if key in self._costs:
            return
        self._costs[key] = Cost()
        self._emit(Phase("trace the function", "trace"))
        leaves, function = tuple(call.leaves), ScriptState(call.afresh()).traced_again
        mesh = layout.mesh_for(None, None, leaves) or internals.current_mesh()
        with optional(self._untraced), compat.without_debug_checks():
            program = target.by_shapes(VerifyRequest(function, leaves, mesh))
            if not has_run:
                self._emit(Ran(0, tuple(range(target.devices_of(program)))))
            target.compile_for(self._settings.target, program, key[1], self._emit)

    def _untraced(self, error: Exception) -> None:
        text = f"it was not compiled for the {self._settings.target}: {first_line(error)}"
        self._emit(Caveat("not-compiled", text))

    def _key(self, call: Call, devices: int) -> tuple[str, str] | None:
        name = call.target.name
        like = measuring.name_of(call.leaves, (call.static, devices))
        # Closures of one factory have one name. They are told apart by the order of their calls.
        known, made_of = self._sources[name, like], call.target.inner or call.target.function
        number = known.get(source := (id(made_of), repr(call.target.options)), (len(known),))[0]
        key = (name, like + f".{number}" * bool(number))
        if key in self._costs or sum(each == name for each, _ in self._costs) < _MOST_PROGRAMS:
            known[source] = (number, made_of)  # which keeps its id from being used again
            return key
        self._emit(NotTested(f"the cost of its programs after the first {_MOST_PROGRAMS}"))
        return None


def _compiled_anew(call: Call) -> jax.stages.Compiled:
    """A pmap, or a shard_map outside jit, does not give its executable."""
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=measuring.named_sharding(x))
        if isinstance(x, jax.Array)
        else x
        for x in call.leaves
    ]
    with warnings.catch_warnings(), compat.without_debug_checks():
        warnings.simplefilter("ignore")  # of a jit around pmap
        return jax.jit(ScriptState(call.afresh()).traced_again).lower(*shapes).compile()


def _holds_nan(array: Any) -> bool:
    is_inexact = isinstance(array, jax.Array) and jax.numpy.issubdtype(array.dtype, np.inexact)
    return is_inexact and any(
        np.isnan(np.asarray(each.data)).any() for each in array.addressable_shards
    )
