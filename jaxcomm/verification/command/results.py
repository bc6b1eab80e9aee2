"""Judges the calls of the user's command as they come, with one result for each function."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from jaxcomm.core.catalog import OUTSIDE_JIT
from jaxcomm.core.costs import Cost
from jaxcomm.core.events import Comparison, Facts, Note, NotTested, Outcome, Phase
from jaxcomm.core.node import Machine
from jaxcomm.core.values import KeptLeaf
from jaxcomm.core.verdict import has_reference
from jaxcomm.core.wire import Event
from jaxcomm.verification.cases import Judged, judge_case
from jaxcomm.verification.command.coverage import Coverage
from jaxcomm.verification.command.duplicates import Batches
from jaxcomm.verification.events import (
    CallCounts,
    CaseProgress,
    Caveat,
    Divergence,
    Fed,
    NoProgram,
    ProgramCall,
    RaisesSharded,
    Ran,
    Sighted,
)
from jaxcomm.verification.findings import FAILING_CAVEATS

# A limit for each function. Beyond it, a call is kept only if it shows something new.
_MOST_CALLS = 200  # of each process
_BEFORE_THE_CALL = "The replicas differed before the call: look at what made this argument."


@dataclass(frozen=True)
class WatchedCall:
    call: ProgramCall
    pid: str
    outcomes: list[Outcome]  # later ones come from the diagnosis
    seconds: float = 0.0

    @property
    def ran(self) -> Ran:
        """A call that did not return has neither a number nor devices."""
        return next(iter(self.outcomes[0].events_of(Ran)), Ran(0, ()))

    @property
    def went_wrong(self) -> bool:
        first = self.outcomes[0]
        return bool(first.breakdown) or any(c.mismatches for c in first.events_of(Comparison))

    @property
    def remarks(self) -> set[object]:
        return {
            _gist(each) for each in self.outcomes[0].events if isinstance(each, (Caveat, NotTested))
        }

    @property
    def caveats(self) -> set[str]:
        return {each.cause for each in self.outcomes[0].events_of(Caveat)}

    @property
    def is_of_a_program(self) -> bool:
        first = self.outcomes[0]
        says_something = any(not isinstance(x, (CaseProgress, Fed, Ran)) for x in first.events)
        return not first.events_of(NoProgram) and bool(first.breakdown or says_something)


@dataclass
class _Function:
    by_process: dict[int, list[WatchedCall]] = field(default_factory=lambda: defaultdict(list))
    batches: Batches = field(default_factory=Batches)
    coverage: Coverage = field(default_factory=Coverage)
    seconds: float = 0.0

    @property
    def calls(self) -> list[WatchedCall]:
        return [call for _, kept in sorted(self.by_process.items()) for call in kept]


class CommandJudge:
    """Collects and judges the command's calls, in bounded memory however long the command runs."""

    def __init__(self) -> None:
        # By name, and by whether it runs on one device.
        self._functions: dict[tuple[str, bool], _Function] = defaultdict(_Function)
        self.refusals: dict[str, RaisesSharded] = {}  # the last of each function

    @property
    def calls(self) -> list[WatchedCall]:
        return [call for function in self._functions.values() for call in function.calls]

    @property
    def by_id(self) -> dict[str, list[WatchedCall]]:
        return {self._id(*key): function.calls for key, function in self._functions.items()}

    @property
    def uses_several_devices(self) -> bool:
        """A call that did not return may have."""
        # An operation that could not be compared has no result to withhold the verdict.
        coverages = ((self._id(*key), each.coverage) for key, each in self._functions.items())
        used = (each.devices for id_, each in coverages if id_ != OUTSIDE_JIT or each.judged)
        return len(set().union(*used)) > 1 or any(not each.ran.devices for each in self.calls)

    def take(self, call: WatchedCall) -> None:
        first = call.outcomes[0]
        for refusal in first.events_of(RaisesSharded):
            self.refusals[call.call.name] = refusal
        if not call.is_of_a_program:
            return
        function = self._functions[call.call.name, len(call.ran.devices) == 1]
        function.batches.take(call.call.process, call.pid, call.ran.step, first)
        function.coverage.take(first)
        function.seconds += call.seconds
        kept = function.by_process[call.call.process]
        is_new = call.went_wrong or call.caveats.difference(*(each.caveats for each in kept))
        # The script's side sends only so many values and costs.
        is_wanted = is_new or any(isinstance(each, (KeptLeaf, Cost)) for each in first.events)
        is_wanted = is_wanted or any(each.made_nan for each in first.events_of(Facts))
        # A later call that passes adds only to the coverage, and calls after a wrong one nothing.
        has_details = bool(first.events_of(Note))
        adds = not kept or has_details or call.remarks.difference(*(x.remarks for x in kept))
        if (is_wanted or (adds and len(kept) < _MOST_CALLS)) and not (kept and kept[-1].went_wrong):
            events = tuple(each for each in first.events if not isinstance(each, (Phase, Sighted)))
            call.outcomes[0] = replace(first, events=events, log="")
            kept.append(call)

    def count(self, tally: CallCounts) -> None:
        for (name, is_alone), function in self._functions.items():
            calls = (tally.calls_alone if is_alone else tally.calls).get(name, 0)
            function.coverage.calls = max(function.coverage.calls, calls)

    def judged(self, machine: Machine) -> list[Judged]:
        # A helper may well be replicated, so "not sharded" is reported only if no program is.
        spread = [x for (_, is_alone), x in self._functions.items() if not is_alone]
        is_sharded = not all("not-sharded" in each.calls[0].caveats for each in spread)
        judged = [
            self._judge(self._id(name, is_alone), function, machine, is_sharded or is_alone)
            for (name, is_alone), function in self._functions.items()
        ]
        return [each for each in judged if each.result.id != OUTSIDE_JIT or _says_something(each)]

    def _id(self, name: str, is_alone: bool) -> str:
        has_a_namesake = is_alone and (name, False) in self._functions
        return f"verify.{name}" + ".one-device" * has_a_namesake

    def _explained(self, event: Event, at: ProgramCall) -> Event:
        """Puts unequal arguments down to an earlier program, if one returned unequal replicas."""
        if not (isinstance(event, Divergence) and event.is_in_the_arguments):
            return event
        earlier = [each for each in self.calls if each.call.number < at.number]
        events = [event for each in earlier for event in each.outcomes[0].events]
        divergences = (each for each in events if isinstance(each, Divergence))
        if any(each.unreduced and not each.is_in_the_arguments for each in divergences):
            return replace(event, remark=_BEFORE_THE_CALL, is_in_the_arguments=False)
        return event

    def _judge(self, id_: str, function: _Function, machine: Machine, is_sharded: bool) -> Judged:
        calls = function.calls
        end = next((n for n, call in enumerate(calls) if call.went_wrong), len(calls) - 1)
        last, events = calls[end], list(_merged(calls[: end + 1]))
        is_proved = bool(function.coverage.judged)
        events = [
            NotTested(x.text) if id_ == OUTSIDE_JIT and _is_a_limit(x) else x
            for x in events
            if not isinstance(x, Caveat)
            or not ((is_sharded and x.cause == "not-sharded") or (is_proved and x.until_proved))
        ]
        if last.went_wrong:  # what its first call proved no longer stands
            events = [x for x in events if not (isinstance(x, Note) and x.key == "proof")]
        events += function.batches.duplicates()
        events += function.coverage.events() if id_ != OUTSIDE_JIT else ()
        explained = tuple(self._explained(event, last.call) for event in events)
        outcomes = [replace(last.outcomes[0], events=explained), *last.outcomes[1:]]
        judged = judge_case(id_, outcomes, function.seconds, machine)
        if last.went_wrong and last.ran.step > 1 and id_ != OUTSIDE_JIT:
            found = (replace(x, evidence=(_at(last), *x.evidence)) for x in judged.findings[:1])
            return replace(judged, findings=(*found, *judged.findings[1:]))
        return judged


def _merged(calls: Sequence[WatchedCall]) -> Iterator[Event]:
    """Yields the events of all calls, and each remark once."""
    said: set[object] = set()
    for call in calls:
        for event in call.outcomes[0].events:
            if isinstance(event, (Caveat, NotTested)):
                if _gist(event) in said:
                    continue
                said.add(_gist(event))
            if isinstance(event, Caveat) and event.cause == "mesh-dependent" and call.ran.step > 1:
                event = replace(event, lines=(_at(call), *event.lines))
            elif isinstance(event, KeptLeaf) and call.call.process:
                event = replace(event, name=f"{event.name} in process {call.call.process}")
            yield event


def _gist(remark: Caveat | NotTested) -> object:
    """One fault shows with other numbers at each call."""
    if isinstance(remark, Caveat) and remark.cause in FAILING_CAVEATS:
        is_of_a_key = remark.operation and remark.operation.name.startswith("random_")
        return remark.cause, remark.axis, bool(is_of_a_key)
    return remark


def _at(call: WatchedCall) -> str:
    return f"at call {call.ran.step:,} of the function"


def _is_a_limit(event: Event) -> TypeGuard[Caveat]:
    return isinstance(event, Caveat) and event.cause in ("not-replayed", "weak-reference")


def _says_something(judged: Judged) -> bool:
    return bool(judged.findings) or has_reference(judged.result)
