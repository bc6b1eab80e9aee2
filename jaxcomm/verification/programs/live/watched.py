"""One watched call: it runs as it would have without jaxcomm, and is then examined."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxcomm.core.errors import optional
from jaxcomm.core.events import Comparison, Facts, Failed, NotTested, Phase
from jaxcomm.core.text import first_line, some
from jaxcomm.core.wire import Emit, FromWorker
from jaxcomm.device import compat
from jaxcomm.device.compat import internals, primitives
from jaxcomm.device.shards import joined
from jaxcomm.verification.events import (
    CaseProgress,
    CaseStage,
    Caveat,
    Draft,
    NoProgram,
    Observe,
    ProgramCall,
    Resume,
)
from jaxcomm.verification.programs.examine import Examination, Subject
from jaxcomm.verification.programs.keeping import Keeper
from jaxcomm.verification.programs.live import calls, copies, replay
from jaxcomm.verification.programs.live.calls import Call
from jaxcomm.verification.programs.live.given import Given
from jaxcomm.verification.programs.live.replay import AsCalled, NoReplay, Replay
from jaxcomm.verification.programs.reference.reruns import Reference
from jaxcomm.verification.programs.saving import case_file
from jaxcomm.verification.programs.tracing import arguments, jaxprs, precision


@dataclass
class Variant:
    """A function with one signature of arguments."""

    number: int = 0  # of the call at which it was examined; 0 if it runs on one device
    reference: Reference | None = None  # while its values are kept, if it can be replayed
    is_replayed: bool = False
    size: int = 0
    differentiates: bool = True
    is_manual: bool = False
    is_coarse: bool = True

    def describe(self, jaxpr: internals.Jaxpr) -> None:
        sites = list(jaxprs.sites(jaxpr))
        self.differentiates = any(internals.is_of_a_gradient(site.equation) for site in sites)
        self.is_manual = any(site.name in primitives.MANUAL for site in sites)
        self.is_coarse = precision.is_coarse(jaxpr)


@dataclass
class History:
    """What is known of all programs of one name, as a loop may recreate a function each time."""

    examined: dict[str, int] = field(default_factory=dict)  # call numbers, by program identity
    parted: copies.Parted = field(default_factory=dict)


class WatchedCall:
    """Runs and examines one call. Failures of jaxcomm's own code propagate to the observer."""

    def __init__(
        self,
        call: Call,
        began: ProgramCall,
        settings: Observe,
        emit: Emit,
        keeper: Keeper | None,
        is_fresh: Callable[[Any], bool],
    ) -> None:
        self._call, self._began, self._settings = call, began, settings
        self._send, self._keeper, self._is_fresh = emit, keeper, is_fresh
        self._replay = Replay(call, emit)
        self._stage: CaseStage = "as called"
        self._inputs_are_kept = self._is_suspect = self.has_a_verdict = False
        self._draft: str | None = None

    @functools.cached_property
    def _given(self) -> Given:
        self._emit(Phase("compare the replicas of the arguments", "host"))
        return Given(self._call, self._began.step, self._is_fresh)

    def run(self, variant: Variant | None) -> Any:
        call, name = self._call, self._began.name
        self._emit(CaseProgress("as called"))
        self._emit(Phase(f"trace {name}", "trace"))
        trace = None if variant else call.trace
        with optional(), compat.without_debug_checks():
            if call.target.donates or any(map(compat.is_ref, call.leaves)):
                self._read_inputs(variant)
            # Save first, as the call may crash the process.
            saves = self._settings.drafts and call.seems_to_span_devices()
            if trace and (saves or call.refs_of_its_closure):
                self._save(self._replay.before_the_call())
        self._emit(Phase(f"compile and start {name}", "compile"))
        try:
            return call.run()
        except jax.errors.JaxRuntimeError as error:
            if not variant and "RESOURCE_EXHAUSTED" not in str(error):
                with optional():
                    self._examine_refusal()
            raise

    def judge(self, result: Any, variant: Variant | None, history: History) -> Variant:
        leaves = [*self._call.leaves, *jax.tree.leaves(result)]
        has_values = jax.tree.leaves(result) or any(map(compat.is_ref, leaves))
        has_values = has_values or self._call.refs_of_its_closure
        if not (has_values and calls.spans_devices(leaves) and self._finishes(result)):
            self._emit(NoProgram())
            return variant or Variant()
        self._emit(CaseProgress("judging"))
        with compat.without_debug_checks(), optional(self._unreadable):
            for event in (*self._given.for_the_judge, *self._given.unequal):
                self._emit(event)
            if self._given.unequal:
                return variant or Variant(self._began.number)
            if variant:
                self._keep(variant, result)
            else:
                variant = Variant(self._began.number, size=calls.bytes_of(self._call.leaves))
                self._examine(variant, result, history.examined)
            self._follow_state(history, result)
        return variant or Variant()

    def _unreadable(self, error: Exception) -> None:
        self._emit(Caveat("not-replayed", f"it could not be read ({first_line(error)})"))

    def _finishes(self, result: Any) -> bool:
        name = f"wait for {self._began.name}"
        self._emit(Phase(name, "host" if compat.platform().virtual else "connect"))
        with optional():  # the user's code will get the error where it normally would
            jax.block_until_ready(result)
            return True
        return False

    def _examine(self, variant: Variant, result: Any, examined: dict[str, int]) -> None:
        variant.is_manual = not self._call.target.is_jit
        with optional(functools.partial(self._without_replay, variant, result)):
            if self._call.trace:
                variant.describe(self._call.trace.jaxpr)
            self._against_one_device(variant, result, examined)
        if names := self._replay.state.disturbed:
            text = f"tracing its Python code again may have changed the script's {some(names)}"
            self._emit(Caveat("state-changed", text))
        if self._draft and not self._is_suspect:
            case_file.remove(self._draft)

    def _against_one_device(self, variant: Variant, result: Any, examined: dict[str, int]) -> None:
        call, compiled = self._call, self._call.compiled()
        if obstacle := replay.lacking([*call.leaves, *jax.tree.leaves(result)], compiled):
            raise NoReplay(obstacle)
        subject = self._replay.subject(compiled, result)
        variant.describe(subject.program.jaxpr)
        identity = replay.identity(subject.program)
        reference = Reference(subject.program, self._send)
        if identity in examined:
            variant.number, variant.is_replayed = examined[identity], True
            variant.reference = reference
            self._keep(variant, result)
        else:
            self._save(subject)
            ran, searches = (self._replay.outputs(result), compiled), self._settings.searches
            retraced = None if call.trace else self._replay.state
            examination = AsCalled(subject, self._emit, searches, self._keeper, ran, retraced)
            self._inputs_are_kept, reference = True, examination.reference
            examination.run()
            examined[identity], variant.is_replayed = variant.number, True
        is_of_use = self._keeper and not (call.refs_of_its_closure or self.has_a_verdict)
        variant.reference = reference.with_inputs([], self._send) if is_of_use else None

    def _without_replay(self, variant: Variant, result: Any, error: Exception) -> None:
        if self.has_a_verdict:
            return
        why = str(error) if isinstance(error, NoReplay) else first_line(error)
        self._emit(CaseProgress("judging"))
        self._keep(variant, result)
        kept = ", and its values kept" if self._keeper else ""
        self._emit(Caveat("not-replayed", f"it was not replayed on one device: {why}"))
        self._emit(NotTested(f"against one device; its replicas were compared{kept}"))

    def _keep(self, variant: Variant, result: Any) -> None:
        """Keeps the call's values, and compares the replicas of its result."""
        self._emit(Phase("compare the replicas", "host"))
        keeper, reference = self._keeper, None if self._replay.obstacle else variant.reference
        if keeper and reference:
            inputs = list(map(arguments.on_host, self._replay.inputs))
            keeper.keep_inputs(reference.program, inputs)
            keeper.keep(reference.with_inputs(inputs, self._send), self._replay.outputs(result))
        else:
            self._keep_unreplayed_inputs()
        for name, leaf in arguments.named_leaves(result, "result"):
            if not (arguments.is_array(leaf) and leaf.size):
                continue
            shards = copies.shards_of(leaf)
            for event in copies.compare(name, shards, variant.is_manual):
                if not (variant.is_replayed and isinstance(event, Comparison)) or event.mismatches:
                    self._emit(event)
            if not getattr(leaf, "is_fully_addressable", True):
                for held in copies.for_other_processes(
                    name, self._began.step, shards, variant.is_manual
                ):
                    self._emit(held)
            if keeper and not reference:
                keeper.keep_unmeasured(name, joined(shards), variant.is_coarse)

    def _read_inputs(self, variant: Variant | None) -> None:
        _ = self._given
        if self._replay.obstacle or (variant and not variant.reference):
            self._keep_unreplayed_inputs()
        _ = self._replay.inputs

    def _keep_unreplayed_inputs(self) -> None:
        """Keeps the inputs one at a time, as together they may be too large to hold."""
        if self._keeper and not self._inputs_are_kept:
            self._inputs_are_kept = True
            self._emit(Facts(settings=compat.settings_that_change_values()))
            leaves = self._call.leaves if self._replay.obstacle else self._replay.inputs
            for name, leaf in zip(self._call.names, leaves, strict=True):
                self._keeper.keep_input(name, joined(copies.shards_of(leaf)))

    def _follow_state(self, history: History, result: Any) -> None:
        may_part = self._settings.mesh_dependent or self._replay.obstacle
        if self._call.target.is_pmap and not may_part:
            for event in copies.fed_back(history.parted, self._replay.inputs, result):
                self._emit(event)
            history.parted = copies.parted_state(self._replay.inputs, result)

    def _save(self, subject: Subject) -> None:
        if self._settings.drafts:
            self._emit(Phase("save the case", "host"))
            path = os.path.join(self._settings.drafts, f"{os.getpid()}-{self._began.number}.py")
            try:
                case_file.write(path, self._began.name, subject.program)
            except Exception as error:  # a failure here must not cost the verdict
                self._emit(Draft(problem=first_line(error), lacks_room=isinstance(error, OSError)))
            else:
                self._draft = path
                self._emit(Draft(path))

    def _examine_refusal(self) -> None:
        """Examines a program that XLA refused, which is a finding if it works op by op."""
        if not self._call.seems_to_span_devices():
            return
        subject = self._replay.subject(afresh=True)
        if jaxprs.holds(subject.program.callbacks.loud, *primitives.CALLBACKS):
            return
        self._save(subject)
        examination = Examination(subject, self._emit, self._settings.searches, False, None)
        try:
            examination.run()
        except jax.errors.JaxRuntimeError as error:
            if (stage := self._stage) in ("one device", "sharded"):
                self.has_a_verdict = True
                self._emit(Failed.of(error))
                self._emit(self._began)
                if self._settings.searches:
                    examination.run(Resume(stage, ()))

    def _emit(self, event: FromWorker) -> None:
        if isinstance(event, CaseProgress):
            self._stage = event.name
        is_wrong = isinstance(event, Comparison) and bool(event.mismatches)
        self.has_a_verdict |= is_wrong
        self._is_suspect |= is_wrong or (
            isinstance(event, Caveat) and event.cause == "mesh-dependent"
        )
        self._send(event)
