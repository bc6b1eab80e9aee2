"""Captures one call: it runs as it would have without jaxcomm, and is then compared."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcomm.core.errors import optional
from jaxcomm.core.events import Comparison, Failed, NotTested, Phase
from jaxcomm.core.text import first_line, some
from jaxcomm.core.wire import Emit, Event, FromWorker
from jaxcomm.device import compat
from jaxcomm.device.compat import primitives
from jaxcomm.device.shards import HostShard
from jaxcomm.verification.events import (
    CaseProgress,
    CaseStage,
    Caveat,
    Divergence,
    Draft,
    Examined,
    Observe,
    ProgramCall,
    RaisesSharded,
    Resume,
    Workaround,
)
from jaxcomm.verification.programs import reading, sharded, team
from jaxcomm.verification.programs.compare import Result, Subject, examine
from jaxcomm.verification.programs.keeping import Keeper
from jaxcomm.verification.programs.live import between, copies, replay
from jaxcomm.verification.programs.live.between import HeldShard, Replicas
from jaxcomm.verification.programs.live.calls import Call, spans_devices
from jaxcomm.verification.programs.live.following import Following
from jaxcomm.verification.programs.live.given import Given
from jaxcomm.verification.programs.live.replay import Replay
from jaxcomm.verification.programs.live.schedule import Schedule, Track
from jaxcomm.verification.programs.live.variants import Variant
from jaxcomm.verification.programs.proof import MostlyNaN
from jaxcomm.verification.programs.saving import case_file
from jaxcomm.verification.programs.team import ALONE, NoReplay
from jaxcomm.verification.programs.tracing import arguments, jaxprs
from jaxcomm.verification.programs.tracing.program import Program

_MOST_CLOSURES = 40


class Capture:
    """Runs and examines one call. Failures of jaxcomm's own code propagate to the observer."""

    def __init__(
        self,
        call: Call,
        began: ProgramCall,
        settings: Observe,
        emit: Emit,
        schedule: Schedule,
        is_fresh: Callable[[Any], bool],
    ) -> None:
        self._call, self._began, self._settings = call, began, settings
        self._send, self._schedule, self._is_fresh = emit, schedule, is_fresh
        self._replay = Replay(call, emit)
        self._following = Following(call, self._replay, settings, self._emit)
        self._stage: CaseStage = "as called"
        self._is_suspect = self.has_a_verdict = self._is_compared = False
        self._is_late = call.has_run  # its result looked suspicious
        self._draft: str | None = None
        self._called_at = 0.0
        self._team, self._started = ALONE, time.monotonic()
        self.keeper: Keeper | None = None
        self.seconds = (0.0, 0.0)  # of the call itself: until it returned, and until it had ended

    @property
    def cost(self) -> float:
        """Returns the seconds so far that the script would not have spent."""
        return time.monotonic() - self._started

    @contextlib.contextmanager
    def _on_the_scripts_time(self) -> Iterator[None]:
        cost = self.cost
        try:
            yield
        finally:
            self._started = time.monotonic() - cost

    @functools.cached_property
    def _given(self) -> Given:
        self._emit(Phase("compare the replicas of the arguments", "host"))
        return Given(self._call, self._is_fresh)

    def run(self, variant: Variant | None) -> Any:
        call, name = self._call, self._began.name
        self._emit(CaseProgress("as called"))
        self._emit(Phase(f"trace {name}", "trace"))
        try:
            trace = call.trace
            with optional(), compat.without_debug_checks():
                changes = call.target.donates or any(map(compat.is_ref, call.leaves))
                if changes and self._settings.judges:
                    self._read_inputs()
                # Save first, as the call may crash the process.
                is_alone = not (variant or self._replay.processes(None))
                saves = self._settings.drafts and is_alone and call.seems_to_span_devices()
                if trace and (saves or call.refs_of_its_closure):
                    subject = self._replay.before_the_call()
                    if saves:
                        self._save(subject)
            self._emit(Phase(f"compile and start {name}", "compile"))
            with self._on_the_scripts_time():
                self._called_at = time.perf_counter()
                result = call.run()
                self.seconds = (time.perf_counter() - self._called_at, 0.0)
                return result
        except Exception as error:
            if call.has_raised and not variant and "RESOURCE_EXHAUSTED" not in str(error):
                with optional():
                    self._examine_refusal(error)
            raise

    def devices(self, result: Any) -> tuple[int, ...]:
        """Waits for the call, and returns its devices; none if it has nothing to compare."""
        call, results = self._call, jax.tree.leaves(result)
        arrays = [
            x for x in (*call.leaves, *results) if isinstance(x, jax.Array) or compat.is_ref(x)
        ]
        arrays += call.refs_of_its_closure
        if not (results or any(map(compat.is_ref, arrays))) or not self._finishes(result):
            return ()
        self.seconds = (self.seconds[0], time.perf_counter() - self._called_at)
        used = {device for each in arrays for device in each.sharding.device_set}
        is_spread = self._replay.processes(result)
        everyone = enumerate(jax.devices())  # work on the CPU beside GPUs is the host's
        return tuple(
            n
            for n, x in everyone
            if x in used or (call.target.is_pmap and x.process_index in is_spread)
        )

    def judge(self, result: Any, variant: Variant, step: int) -> None:
        self._emit(CaseProgress("judging"))
        with contextlib.ExitStack() as stack:
            stack.enter_context(compat.without_debug_checks())
            stack.enter_context(optional(self._unreadable))
            self._meet(stack, result, variant)
            turn = variant.turns if variant.spans_processes else step
            if self._arguments_are_equal():
                self._examine(variant, result, turn)
                self._compare_replicas(variant, result)
                self._follow(variant, result, step)
            if self._team.any(self._schedule.is_due(variant.track, turn)):
                awaits = bool(variant.course and variant.course.unmoved)
                once = self.keeper.seconds if self.keeper else 0.0
                self._schedule.plan(variant.track, turn, self.cost, awaits, self._team, once)

    def end_soon(self) -> bool:
        return self._team.end_soon()

    def _meet(self, stack: contextlib.ExitStack, result: Any, variant: Variant) -> None:
        """Meets the other processes that ran the call. Without them it cannot be replayed."""
        if members := self._replay.processes(result):
            variant.spans_processes = True
            variant.function.shared_calls += 1
            name = f"{self._began.name}/{variant.function.shared_calls}"
            try:
                self._team = stack.enter_context(team.meeting(members, name, self._emit))
            except NoReplay as absence:
                self._replay.obstacle = str(absence)
                self._emit(NotTested(f"its replicas against those of other processes: {absence}"))
        try:
            self._team.require(self._replay.obstacle)
        except NoReplay as obstacle:
            self._replay.obstacle = str(obstacle)

    def _arguments_are_equal(self) -> bool:
        given, together = self._given, self._team.events
        self._of_arguments = Replicas(given.held, self._team)
        unequal = together(given.unequal)
        if not unequal and self._of_arguments.are_decisive:
            unequal = list(self._of_arguments.events())
        for event in (*together(given.fed), *unequal):
            if not self._call.target.is_an_operation:  # the programs around it tell of these
                self._emit(event)
        return not unequal

    def _unreadable(self, error: Exception) -> None:
        self._emit(Caveat("not-replayed", f"it could not be read ({first_line(error)})"))

    def _finishes(self, result: Any) -> bool:
        name = f"wait for {self._began.name}"
        self._emit(Phase(name, "host" if compat.platform().virtual else "connect"))
        # The user's code will get an error where it normally would.
        with optional(), self._on_the_scripts_time():
            jax.block_until_ready(result)
            return True
        return False

    def _examine(self, variant: Variant, result: Any, turn: int) -> None:
        with optional(functools.partial(self._without_replay, variant, result)):
            if not variant.track.watched:
                variant.is_manual = not self._call.target.is_jit
                if self._call.trace:
                    variant.describe(self._call.trace.jaxpr)
            if obstacle := self._replay.obstacle or max(self._team.gather(variant.obstacle)):
                raise NoReplay(obstacle)
            self._against_the_reference(variant, result, turn)
        if not self._replay.obstacle and (names := self._replay.state.disturbed):
            text = f"tracing its Python code again may have changed the script's {some(names)}"
            self._emit(Caveat("state-changed", text))
        if self._draft and not self._is_suspect:
            case_file.remove(self._draft)

    def _against_the_reference(self, variant: Variant, result: Any, turn: int) -> None:
        call, earlier = self._call, variant.reference_for(self._call)
        if self._team.any(not earlier):
            subject = self._traced(variant, result)
        else:
            assert earlier
            subject = self._replay.subject_like(earlier, self._team)
        track, reference = variant.track, subject.reference
        self._following.reference = reference
        is_due = self.keeper or self._is_late or self._schedule.is_due(track, turn)
        is_due = (not earlier and _has_new_constants(track, reference.program)) or is_due
        if self._team.any(is_due or not track.is_proved):
            is_brief = not self._team.any(not track.is_proved) or call.target.is_an_operation
            reference.is_of_a_later_call = is_brief
            if not (is_brief or variant.function.is_alone):
                self._save(subject)
            check = functools.partial(self._rule_out_other_reasons, subject, variant)
            ran = Result(self._replay.outputs(result), None if is_brief else call.compiled(), check)
            self._keep_inputs(reference.program)
            subject = replace(
                subject, result=ran, is_brief=is_brief, mesh_dependent=call.target.is_an_operation
            )
            examine(subject, self._emit, self._settings.searches, self.keeper)
            track.is_proved = self._is_compared = True
            if self._is_suspect and not self._draft and (self.has_a_verdict or not track.is_saved):
                self._save(subject)
            track.is_saved |= self._is_suspect
        variant.reference = reference.for_a_later_call([], ALONE, self._send)

    def _traced(self, variant: Variant, result: Any) -> Subject:
        """Traces the call, and joins the track of an equal program if there is one."""
        call, tracks = self._call, variant.function.tracks
        subject = self._replay.subject(call.compiled(), result, self._team)
        program = subject.reference.program
        variant.describe(program.jaxpr)
        variant.trace = call.trace and call.trace.jaxpr
        variant.constants = replay.host_constants_of(program.jaxpr)
        if len(set(self._team.gather(len(jaxprs.sites(program.jaxpr))))) > 1:
            raise NoReplay("its processes have traced different programs")
        if (identity := replay.identity(program)) not in tracks:
            tracks[identity] = (
                Track(self._began.number) if variant.track.is_proved else variant.track
            )
        variant.track = tracks[identity]
        return subject

    def _rule_out_other_reasons(self, subject: Subject, variant: Variant) -> None:
        """Raises if wrong values may be no fault of the program that was compared."""
        changed = variant.constants != replay.host_constants_of(subject.reference.program.jaxpr)
        self._team.require("an array of its closure has changed since it was compiled" * changed)
        if self._of_arguments.differ:
            self._blame_the_arguments()
            raise NoReplay("its arguments differ between processes")
        if not self._call.trace:
            self._replay.require_one_program(subject)
        if not self._team.is_alone:
            digests = np.frombuffer(
                "".join(replay.constants_of(subject.reference.program.jaxpr)).encode() or b"-",
                np.uint8,
            )
            shard = HostShard(jax.devices().index(jax.local_devices()[0]), (slice(None),), digests)
            self._of_arguments = Replicas(
                [*between.held("its constants and closed-over arrays", [shard], True)], self._team
            )
            if self._of_arguments.differ:
                self._rule_out_other_reasons(subject, variant)

    def _blame_the_arguments(self) -> None:
        self._emit(CaseProgress("judging"))
        for event in self._of_arguments.events():
            self._emit(event)

    def _without_replay(self, variant: Variant, result: Any, error: Exception) -> None:
        if self.has_a_verdict:
            return
        self._emit(CaseProgress("judging"))
        if self.keeper:
            self._keep_inputs()
            for name, leaf in self._leaves_of(result):
                self.keeper.keep_unmeasured(name, reading.whole(leaf), variant.is_coarse)
        caveat = replace(team.not_replayed(error), until_proved=isinstance(error, MostlyNaN))
        if not (variant.track.is_proved or caveat.until_proved or self._replay.obstacle):
            variant.obstacle = caveat.text.partition(": ")[2]
        if variant.track.is_proved and not self._schedule.is_early(variant.track):
            return self._emit(NotTested(f"a later call: {caveat.text}"))
        self._emit(caveat)
        if not caveat.until_proved:
            kept = ", and its values kept" if self.keeper else ""
            self._emit(NotTested(f"against a reference; its replicas were compared{kept}"))

    def _compare_replicas(self, variant: Variant, result: Any) -> None:
        if self.has_a_verdict:
            return
        self._emit(CaseProgress("judging"))
        self._emit(Phase("compare the replicas", "host"))
        events, held = list[Event](), list[HeldShard]()
        is_compared, is_replayed = self._is_compared, variant.track.is_proved
        for name, leaf in self._leaves_of(result):
            is_shared = between.is_shared(leaf)
            if is_shared or not is_replayed or (not is_compared and sharded.has_replicas(leaf)):
                shards = reading.shards_of(leaf)
                events += () if is_compared else copies.compare(name, shards, variant.is_manual)
                held += between.held(name, shards) if is_shared else ()
        if is_replayed or not self._schedule.is_early(variant.track):
            events = [
                each for each in events if not isinstance(each, Comparison) or each.mismatches
            ]
        replicas = Replicas(held, self._team)
        if replicas.differ and self._of_arguments.differ:
            return self._blame_the_arguments()
        for event in (*self._team.events(events), *replicas.events(variant.is_manual)):
            self._emit(event)

    @staticmethod
    def _leaves_of(result: Any) -> list[tuple[str, Any]]:
        leaves = arguments.named_leaves(result, "result")
        return [
            (name, arguments.plain(leaf))
            for name, leaf in leaves
            if arguments.is_array(leaf) and leaf.size
        ]

    def _read_inputs(self) -> None:
        """Reads the arguments before the call donates them."""
        self._finishes([x for x in self._call.leaves if isinstance(x, jax.Array)])
        _ = self._given, self._following.sketched_arguments
        if self._replay.obstacle:
            self._keep_inputs()
        _ = self._replay.inputs

    def _keep_inputs(self, program: Program | None = None) -> None:
        if self.keeper:
            leaves = self._replay.copies or self._call.leaves
            self.keeper.keep_inputs(program, leaves, self._call.names)

    def _follow(self, variant: Variant, result: Any, step: int) -> None:
        following, unmoved = self._following, tuple[str, ...]()
        if not self._call.target.is_an_operation:
            self._emit(Phase("follow the state", "host"))
            following.replicas(variant.function, result)
            if not self.has_a_verdict:
                unmoved = following.course(variant, result, step, self._team)
            if self._settings.follows and self.keeper:
                following.sketches(variant, result, self.keeper, self._team)
        if self._is_compared:
            self._emit(Examined(unmoved))

    def _save(self, subject: Subject) -> None:
        if self._settings.drafts:
            self._emit(Phase("save the case", "host"))
            path = os.path.join(self._settings.drafts, f"{os.getpid()}-{self._began.number}.py")
            try:
                case_file.write(path, self._began.name, subject.reference.program)
            except Exception as error:  # a failure here must not cost the verdict
                self._emit(Draft(problem=first_line(error), lacks_room=isinstance(error, OSError)))
            else:
                self._draft = path
                self._emit(Draft(path))

    def _examine_refusal(self, error: Exception) -> None:
        """Examines a call that raised, which is a finding if it works on one device."""
        call = self._call
        is_spread = (
            call.seems_to_span_devices()
            if call.was_traced or not call.target.is_jit
            else spans_devices(call.leaves)
        )
        if not is_spread or jax.process_count() > 1:
            return
        if not isinstance(error, jax.errors.JaxRuntimeError) or call.target.is_an_operation:
            if self._replay.works_unsharded():
                self._emit(RaisesSharded(first_line(error)))
            return
        subject = self._replay.subject(afresh=True)
        if jaxprs.holds(subject.reference.program.callbacks.loud, *primitives.CALLBACKS):
            return
        self._save(subject)
        try:
            examine(subject, self._emit, self._settings.searches)
        except jax.errors.JaxRuntimeError as again:
            if (stage := self._stage) in ("one device", "sharded"):
                self.has_a_verdict = True
                self._emit(Failed.of(again))
                self._emit(self._began)
                if self._settings.searches:
                    examine(subject, self._emit, True, resume=Resume(stage, ()))

    def _emit(self, event: FromWorker) -> None:
        if isinstance(event, CaseProgress):
            self._stage = event.name
        if self._call.target.is_an_operation:
            event = _at_the_callers_line(event)
        is_wrong = isinstance(event, Comparison) and bool(event.mismatches)
        self.has_a_verdict |= is_wrong
        self._is_suspect |= is_wrong or getattr(event, "cause", "") == "mesh-dependent"
        self._send(event)


def _has_new_constants(track: Track, program: Program) -> bool:
    """A function that is made anew may close over other values, such as another index."""
    if len(track.constants) >= _MOST_CLOSURES:
        return False
    known, constants = len(track.constants), hash(replay.constants_of(program.jaxpr))
    track.constants.add(constants)
    return len(track.constants) > known


def _at_the_callers_line(event: FromWorker) -> FromWorker:
    """JAX traces its own operations once for all callers, so their equations have no line."""
    if isinstance(event, Divergence) and event.operation:
        return replace(event, operation=jaxprs.at_the_callers_line(event.operation))
    if isinstance(event, Workaround):
        return replace(event, operations=tuple(map(jaxprs.at_the_callers_line, event.operations)))
    return event
