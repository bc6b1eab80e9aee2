"""Decides which calls are examined, whose values are kept, and when the command has to stop."""

import contextlib
import itertools
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax

from jaxcomm.core.events import Done
from jaxcomm.core.text import first_line
from jaxcomm.core.values import KeptLeaf
from jaxcomm.core.wire import Emit, FromWorker
from jaxcomm.device.compat import internals
from jaxcomm.verification.events import (
    OUTSIDE_JIT,
    CallCounts,
    Caveat,
    NoProgram,
    Observe,
    ProgramCall,
    Ran,
    StepsDone,
)
from jaxcomm.verification.programs import storage
from jaxcomm.verification.programs.keeping import Keeper
from jaxcomm.verification.programs.live import stopping
from jaxcomm.verification.programs.live.calls import Call, Target, spans_devices
from jaxcomm.verification.programs.live.capture import Capture
from jaxcomm.verification.programs.live.meter import Meter
from jaxcomm.verification.programs.live.origin import Origin
from jaxcomm.verification.programs.live.schedule import MOST_FOLLOWED, Schedule, Track
from jaxcomm.verification.programs.live.sentinel import Probe, Sentinel
from jaxcomm.verification.programs.live.variants import Function, Variant

_FED_BACK = 0.1  # of the arguments' bytes; an evaluation's running sums are smaller
# Calls for each requested step, while no function looks like a train step. On one device they may
# only prepare the data.
_PATIENCE = {False: 100, True: 2000}
_UNWATCHED = Variant(Function(is_alone=True), Track(0))  # for a call with nothing to compare


class _Thread(threading.local):
    is_busy = False


class Observer:
    """Receives every intercepted call. Without a supervisor, it judges all and keeps no values."""

    def __init__(self, settings: Observe, emit: Emit, supervised: bool) -> None:
        self.settings, self._emit, self._supervised = settings, emit, supervised
        self._functions: dict[tuple[str, bool], Function] = {}
        self._numbers, self._thread, self._order = itertools.count(1), _Thread(), 0
        self._given_up: set[str] = set()
        self._examinations: set[int] = set()
        self._stopper, self._sentinel = stopping.Stopper(emit), Sentinel()
        self._schedule = Schedule(settings, judges_all=bool(settings.steps) or not supervised)
        self._meter = Meter(settings, emit)
        self.transformed: set[str] = set()  # the functions that were called under a transform
        self.is_off = False
        self.calls = 0
        self._types_of_state: set[object] = set()
        self.begun = Counter[str]()  # calls on several devices, by function
        self._results: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.called: set[int] = set()  # numbers of the examinations whose programs have run
        self.running: tuple[str, Any] | None = None  # the last function, and its result once known

    def wants_more(self, target: Target) -> bool:
        """Tells whether the next call of an operation is to be seen too, which is slower."""
        variant = target.last[1]
        return bool(variant and variant.track.number and self._schedule.is_early(variant.track))

    def release(self) -> None:
        """Lets go of the arrays of calls that have turned out finite. Any thread may do this."""
        self._sentinel.release()

    def stands_for_a_program(self, number: int) -> bool:
        return number in self._examinations

    def finish(self) -> None:
        """Looks at the last calls, as the process ends."""
        with self.looking_away():
            self._hear_the_sentinel(waits=True)
        counts = (
            {n: f.calls for (n, x), f in self._functions.items() if x == y} for y in (False, True)
        )
        self._emit(CallCounts(*counts))

    @contextlib.contextmanager
    def looking_away(self) -> Iterator[None]:
        """Lets jaxcomm's own programs run unwatched in this thread."""
        was_busy, self._thread.is_busy = self._thread.is_busy, True
        try:
            yield
        finally:
            self._thread.is_busy = was_busy

    def skips(self, name: str) -> bool:
        is_of_no_use = name == OUTSIDE_JIT and not self.settings.judges
        return self._thread.is_busy or self.is_off or name in self._given_up or is_of_no_use

    def lowers(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles a program for the target when the script lowers it, as it may never run."""
        if not self.settings.target or self.skips(target.name) or not internals.runs_eagerly():
            return
        (call := Call(target, args, kwargs)).flatten()
        self._emit(ProgramCall(target.name, next(self._numbers), jax.process_index()))
        try:
            with self.looking_away():
                self._meter.take_lowered(call)
        finally:
            self._emit(Done())

    def call(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the user's call, and returns its result even if jaxcomm's own code fails."""
        self.calls += 1
        call = Call(target, args, kwargs)
        try:
            if self.skips(target.name):
                return call.run()
            with internals.without_mapped_axes() if target.unobserved else contextlib.nullcontext():
                return self._observe(call)
        except Exception as error:
            if call.has_raised:
                raise
            failure = error
        result = call.run()  # which raises if the arguments were at fault
        self._give_up(target.name, failure)
        return result

    @contextlib.contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Stops watching the named function, instead of raising, if the enclosed code fails."""
        try:
            yield
        except Exception as error:
            self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        if not (self.is_off or name in self._given_up):
            self._given_up.add(name)
            frames = (
                each.splitlines()[0].strip() for each in traceback.format_tb(error.__traceback__)
            )
            text = f"jaxcomm itself failed while it watched this function ({first_line(error)})"
            self._tell(name, Caveat("internal-error", text, tuple(frames)[-2:]))

    def _tell(self, name: str, *events: FromWorker) -> None:
        """Reports something of a function, outside any call."""
        self._remember(number := next(self._numbers))
        for event in (ProgramCall(name, number, is_real=False), *events, Done()):
            self._emit(event)

    def _remember(self, number: int) -> None:
        if not self._supervised:
            self.called.add(number)

    def _observe(self, call: Call) -> Any:
        target = call.target
        # A primitive that is run gets arrays, even while JAX 0.4.35 is inside a vmap.
        if not (target.unobserved or internals.runs_eagerly()):
            self.transformed.add(target.name)
            return call.run()
        call.flatten()
        variant = _variant_of(call)
        function = variant.function if variant else self._likely_function(call)
        if self.settings.steps and function.calls >= self.settings.steps:
            self._stop_if_done(call, function, self.settings.steps)
        # A helper must not hide a step that is still running, and may hang.
        hidden = self.running if function.is_alone or target.is_an_operation else None
        self.running, self._thread.is_busy = hidden, True
        if not function.is_alone:
            self.begun[target.name] = function.calls + 1
        try:
            if variant is _UNWATCHED:
                return call.run()
            is_due = not variant or self._schedule.is_due(variant.track, variant.turns + 1)
            is_due = is_due and not (variant and function.went_wrong and self._supervised)
            self._hear_the_sentinel(waits=is_due and not target.is_an_operation)
            if variant and not is_due:
                return self._pass_on(call, variant)
            return self._watch(call, variant)
        finally:
            self.running = hidden or (None if call.has_raised else self.running)
            self._thread.is_busy = False

    def _pass_on(self, call: Call, variant: Variant) -> Any:
        function, name = variant.function, call.target.name
        function.calls, function.noise = function.calls + 1, {}
        function.shared_calls += variant.spans_processes
        self._order += not call.target.is_an_operation
        self.running = self.running or (name, None)
        result = call.run()
        self.running = (name, [result])
        if variant.probed and not function.went_wrong:
            self._sentinel.probe(call, variant.probed, function.calls, (name, variant))
        return result

    def _hear_the_sentinel(self, waits: bool) -> None:
        for probe, spoiled in self._sentinel.answers(waits):
            if spoiled or probe.owner[1].course.ever_spoiled:
                with self.guard(probe.owner[0]):
                    self._take(probe, spoiled, *probe.owner)

    def _take(self, probe: Probe, spoiled: set[int], name: str, variant: Variant) -> None:
        """Judges a call after all if a result has turned NaN, and its arrays are still there."""
        if not (course := variant.course) or variant.function.went_wrong:
            return
        if course.is_news(spoiled) and not variant.spans_processes:
            if call := probe.call and probe.call():
                self._watch(call, variant, probe.step)
                return
            variant.track.due = 0
        lines = (
            "That call was not judged, and its arguments are gone.",
            f"With --steps {probe.step} it is judged.",
        )
        if failure := course.note(probe.step, spoiled, set(probe.leaves), Origin(lines)):
            variant.probed = None
            self._tell(name, Ran(probe.step, variant.devices), failure)

    def _is_fresh(self, leaf: Any) -> bool:
        """Tells data from state. Unwatched calls return state too, so that is known by its type."""
        if id(leaf) in self._results:
            self._types_of_state.add((leaf.shape, leaf.dtype))
        return (leaf.shape, leaf.dtype) not in self._types_of_state

    def _function(self, name: str, is_alone: bool) -> Function:
        return self._functions.setdefault((name, is_alone), Function(is_alone))

    def _likely_function(self, call: Call) -> Function:
        name = call.target.name
        is_known_alone = (name, True) in self._functions and (name, False) not in self._functions
        is_alone = is_known_alone and not spans_devices(call.leaves)
        return self._functions.get((name, is_alone)) or Function(is_alone)

    def _stop_if_done(self, call: Call, function: Function, steps: int) -> None:
        """Exits after enough train steps. Calls of helpers and evaluations are not steps."""
        if call.target.is_an_operation:
            return
        known = [each for (name, _), each in list(self._functions.items()) if name != OUTSIDE_JIT]
        repeated = [function, *(each for each in known if each.calls > 1)]
        # A step on one device counts only in a script that has none on several.
        if any(each.is_a_step and not each.is_alone for each in known):
            repeated = [each for each in repeated if not each.is_alone]
        step = max(
            repeated or [_UNWATCHED.function],
            key=lambda x: (x.differentiates, x.is_a_step or not x.is_alone, x.size),
        )
        is_a_step = step.differentiates if step.is_alone else step.is_a_step
        is_endless = function in repeated and function.calls >= _PATIENCE[function.is_alone] * steps
        if step is function if is_a_step else is_endless:
            self._emit(StepsDone(call.target.name, function.calls, is_a_step, function.is_alone))
            call.has_raised = True  # or the exception would pass for a failure of jaxcomm
            self._stopper.stop()

    def _watch(self, call: Call, variant: Variant | None, late: int = 0) -> Any:
        """Runs and judges a call. `late` is the number of one that has run already."""
        emit, number, signature = self._emit, next(self._numbers), call.signature()
        began = ProgramCall(call.target.name, number, jax.process_index())
        capture = Capture(call, began, self.settings, emit, self._schedule, self._is_fresh)
        function = variant.function if variant else self._likely_function(call)
        capture.keeper = None if late else self._keeper(call, function, variant)
        emit(began)
        judged = None
        try:
            with stopping.signals_after_the_result(lambda: call.has_run, capture.end_soon):
                result = call.result if late else capture.run(variant)
                if devices := capture.devices(result):
                    is_new = not variant
                    variant = variant or self._new_variant(call, capture, number, devices, function)
                    emit(Ran(step := late or variant.function.calls + 1, devices))
                    if not late:
                        self._meter.take(call, is_new, len(devices), *capture.seconds)
                    if self.settings.judges:
                        capture.judge(result, variant, step)
                    elif is_new and call.trace:
                        variant.describe(call.trace.jaxpr)
                    judged = variant
                call.target.variants[signature] = variant or _UNWATCHED
                call.target.last = (signature, variant or _UNWATCHED)
        finally:
            if not (judged or capture.has_a_verdict):
                emit(NoProgram())
            self._remember(number)
            emit(Done())
            self._schedule.spend(capture.cost)
        if judged:
            judged.function.went_wrong |= capture.has_a_verdict
            self._remember(judged.track.number)
            self._examinations |= set() if self._supervised else {judged.track.number}
            if not late:
                self._count(call, judged, capture.keeper)
        for leaf in jax.tree.leaves(call.result):
            with contextlib.suppress(TypeError):  # only ordinary arrays have weak references
                self._results[id(leaf)] = leaf
        # The examination may refer to the call until it is collected.
        result, call.result = call.result, None
        return result

    def _new_variant(
        self, call: Call, capture: Capture, number: int, devices: tuple[int, ...], likely: Function
    ) -> Variant:
        function = self._function(call.target.name, is_alone=len(devices) == 1)
        if (function.is_alone, function.calls) != (likely.is_alone, likely.calls):
            capture.keeper = self._keeper(call, function, None)
        return Variant(function, Track(number), devices, storage.bytes_in(call.leaves))

    def _keeper(self, call: Call, function: Function, variant: Variant | None) -> Keeper | None:
        """Values are kept for the report. To follow a course, only their noise is needed."""
        # Processes measure noise together, and perhaps only one of them writes a report.
        keeps = self.settings.keeps_values or jax.process_count() > 1
        is_kept = keeps and function.is_to_be_kept(variant, self.settings.kept_steps)
        is_followed = self.settings.follows and (
            not variant or variant.track.watched < MOST_FOLLOWED
        )
        if call.target.is_an_operation or not self._supervised or not (is_kept or is_followed):
            return None

        def emit(event: FromWorker) -> None:
            if is_kept or not isinstance(event, KeptLeaf):
                self._emit(event)

        carried = {k: v for each in list(self._functions.values()) for k, v in each.noise.items()}
        return Keeper(emit, function.calls + 1, self._order + 1, carried)

    def _count(self, call: Call, variant: Variant, keeper: Keeper | None) -> None:
        function = variant.function
        function.calls += 1
        if call.target.is_an_operation:
            return
        state = variant.course.state.values() if variant.course else ()
        fed_back = storage.bytes_in(call.leaves[n] for n in state)
        function.feeds_itself |= fed_back > _FED_BACK * variant.size
        function.differentiates |= variant.differentiates
        function.size = max(function.size, variant.size)
        function.kept[variant.track.number] += function.is_to_be_kept(
            variant, self.settings.kept_steps
        )
        function.noise = keeper.noise if keeper else {}
        self._order += 1


def _variant_of(call: Call) -> Variant | None:
    target, signature = call.target, call.signature()
    last_signature, variant = target.last
    if signature != last_signature and (variant := target.variants.get(signature)):
        target.last = (signature, variant)
    return variant  # type: ignore[no-any-return]
