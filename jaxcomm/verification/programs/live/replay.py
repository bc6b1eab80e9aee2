"""Turns the user's call into a program that can run again, and examines the call's result."""

import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcomm.core.events import Comparison, Phase
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat, proof, sketch
from jaxcomm.device.compat import internals
from jaxcomm.verification.events import CaseStage, Caveat
from jaxcomm.verification.programs import sharded
from jaxcomm.verification.programs.examine import Examination, Subject
from jaxcomm.verification.programs.keeping import Keeper
from jaxcomm.verification.programs.live import calls
from jaxcomm.verification.programs.live.calls import Call, bytes_of
from jaxcomm.verification.programs.live.state import ScriptState
from jaxcomm.verification.programs.reference import cost
from jaxcomm.verification.programs.reference.tolerance import Tolerance
from jaxcomm.verification.programs.tracing import arguments, jaxprs, layout
from jaxcomm.verification.programs.tracing.arguments import Arguments
from jaxcomm.verification.programs.tracing.program import Program
from jaxcomm.verification.programs.tracing.trace import FlatFunction, VerifyRequest, trace

# Multiples of the arguments and results: the host holds several reruns and their bounds.
_COPIES_ON_THE_HOST, _COPIES_ON_A_DEVICE = 10, 2


class NoReplay(Exception):
    """Says why a program cannot run again on one device."""


class Replay:
    """Replays a call. It is made before the call, which may donate arguments or change Refs."""

    def __init__(self, call: Call, emit: Emit) -> None:
        self._call, self._emit = call, emit
        self._shardings = [getattr(leaf, "sharding", None) for leaf in call.leaves]
        self._before: Subject | None = None

    @functools.cached_property
    def state(self) -> ScriptState:
        return ScriptState(self._call.afresh())

    @functools.cached_property
    def obstacle(self) -> str:
        """Says why the arguments cannot be copied, if they cannot."""
        return lacking(self._call.leaves)

    @functools.cached_property
    def inputs(self) -> list[Any]:
        if self.obstacle:
            raise NoReplay(self.obstacle)
        self._emit(Phase("copy the arguments", "host"))
        with compat.without_debug_checks():
            return list(map(calls.snapshot, self._call.leaves))

    def before_the_call(self) -> Subject:
        subject = self.subject()
        self._before = subject if self._call.refs_of_its_closure else None
        return subject

    def subject(self, compiled: Any = None, result: Any = None, afresh: bool = False) -> Subject:
        """Traces the call. The executable and the result show which shardings JAX chose."""
        if self._before:
            return self._before
        call, inputs = self._call, tuple(self.inputs)
        self._emit(Phase("trace the function", "trace"))
        given = [_if_spread(each) for each in call.shardings_in(compiled) or self._shardings]
        # A program takes an unreduced argument as its sum.
        given = [None if compat.unreduced_axes(getattr(x, "spec", None)) else x for x in given]
        results = jax.tree.leaves(result)
        mesh = layout.mesh_for(None, given, results) or internals.current_mesh()
        again = self.state.traced_again
        function = again if afresh else call.as_traced() or again
        program, _ = trace(VerifyRequest(function, inputs, mesh, tuple(given) or None))
        if program.callbacks.are_replayed:
            raise NoReplay("its io_callback would have to run again")
        if call.target.lays_out_results and len(results) == len(program.names):
            outputs = tuple(_if_spread(getattr(leaf, "sharding", None)) for leaf in results)
            program = replace(program, layout=replace(program.layout, outputs=outputs))
        retrace = FlatFunction(again, Arguments(inputs, {}), traces_numbers=True)
        program = replace(program, input_names=call.names)
        return Subject(program, retrace)

    def outputs(self, result: Any) -> list[Any]:
        """Copies the result's leaves and the updated Refs, in the program's output order."""
        updated = [*filter(compat.is_ref, self._call.leaves), *self._call.refs_of_its_closure]
        return list(map(calls.own_copy, [*jax.tree.leaves(result), *updated]))


class AsCalled(Examination):
    """Judges the actual result that the user's code receives, instead of running it again."""

    def __init__(
        self,
        subject: Subject,
        emit: Emit,
        searches: bool,
        keeper: Keeper | None,
        ran: tuple[list[Any], Any],
        retraced: ScriptState | None,  # unless the subject has the very trace that was run
    ) -> None:
        super().__init__(subject, emit, searches, False, keeper)
        self._outputs, self._compiled = ran
        self._retraced = retraced

    def _run_sharded(self) -> tuple[list[Any], Any]:
        self._enter("judging")
        sharded.describe(self._program.layout.mesh, self._compiled, self._emit)
        return self._outputs, self._compiled

    def _one_device(
        self, stepwise: Tolerance | None, stage: CaseStage
    ) -> tuple[Tolerance, list[Comparison]]:
        tolerance, wrong = super()._one_device(stepwise, stage)
        if stepwise and wrong and stage != "judging" and not self._wrong(stepwise, self._outputs):
            text = f"it is right as called, but JAX gets {wrong[0].what} wrong on one device"
            self._emit(Caveat("weak-reference", text))
            return stepwise, []
        return tolerance, wrong

    def _report(self, stage: CaseStage, comparisons: list[Comparison], how: str = "") -> bool:
        if self._retraced and any(each.mismatches for each in comparisons):
            self._require_one_program(self._retraced)
        return super()._report(stage, comparisons, how)

    def _require_one_program(self, state: ScriptState) -> None:
        program = self._program
        traces = (
            self._function.trace(program.inputs, program.layout, f"jaxcomm {n}") for n in "12"
        )
        with state.kept():
            differ = len(set(map(_constants, traces))) > 1
        if differ or state.has_drawn:
            raise NoReplay("its Python code makes another program each time that it is traced")


def identity(program: Program) -> str:
    """Returns a hash that is equal for programs that differ only in the values they close over."""
    parts = [str(program.layout), str(program.jaxpr.in_avals)]
    for site in jaxprs.sites(program.jaxpr):
        plain = (x for x in site.equation.params.values() if not jaxprs.is_jaxpr(x))
        parts += [site.name, *map(str, plain), *(str(x.aval) for x in site.equation.outvars)]
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", " ".join(parts)).encode()).hexdigest()


def _constants(jaxpr: internals.Jaxpr) -> tuple[str, ...]:
    equations = [site.equation for site in jaxprs.sites(jaxpr)]
    values = [atom.val for each in equations for atom in each.invars if internals.is_literal(atom)]
    for holder in (jaxpr, *(x for each in equations for x in each.params.values())):
        values += getattr(holder, "consts", ())
    return tuple(sketch.digest(np.asarray(arguments.plain(value))) for value in values)


def _if_spread(sharding: Any) -> Any:
    return sharding if sharding and len(sharding.device_set) > 1 else None


def lacking(leaves: Sequence[Any], compiled: Any = None) -> str:
    """Returns why a call cannot be replayed (other processes, memory), or an empty string."""
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        return "it spans several processes"
    held, scratch = bytes_of(leaves), 0
    if compiled:
        devices = max(len(x.sharding.device_set) for x in leaves if hasattr(x, "sharding"))
        scratch = devices * proof.scratch_bytes(compiled)
    on_a_device = _COPIES_ON_A_DEVICE * (held + scratch)
    on_the_host = _COPIES_ON_THE_HOST * held + on_a_device * compat.platform().virtual
    for needed, free, where in (
        (on_a_device, _free_on_the_device(), "one device"),
        (on_the_host, cost.free_on_the_host(), "the host"),
    ):
        if free is not None and needed > free:
            sizes = f"about {needed >> 20:,} MiB of {where}, which has {free >> 20:,} MiB free"
            return f"that would take {sizes}"
    return ""


def _free_on_the_device() -> int | None:
    stats = jax.local_devices()[0].memory_stats() or {}
    return int(stats["bytes_limit"] - stats["bytes_in_use"]) if stats.get("bytes_limit") else None
