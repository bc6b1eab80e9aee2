"""Judges the calls of the user's command as they come, with one result for each function."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from jaxcomm.core import replicas
from jaxcomm.core.events import Comparison, Mismatch, NotTested, Outcome
from jaxcomm.core.node import Machine
from jaxcomm.core.values import KeptLeaf, relative_gap
from jaxcomm.core.wire import Event
from jaxcomm.verification.cases import Judged, judge_case
from jaxcomm.verification.events import (
    CaseProgress,
    Caveat,
    Divergence,
    HeldShard,
    NoProgram,
    ProgramCall,
)

# A limit for each function. Beyond it, a call is kept only if it shows something new.
_MOST_CALLS = 200  # of each process
_MOST_SHARDS = 100_000  # that wait for other processes' replicas


@dataclass(frozen=True)
class WatchedCall:
    call: ProgramCall
    pid: str
    outcomes: list[Outcome]  # later ones come from the diagnosis
    seconds: float = 0.0

    @property
    def id(self) -> str:
        return f"verify.{self.call.name}"

    @property
    def went_wrong(self) -> bool:
        first = self.outcomes[0]
        return bool(first.breakdown) or any(c.mismatches for c in first.events_of(Comparison))

    @property
    def caveats(self) -> set[str]:
        return {each.cause for each in self.outcomes[0].events_of(Caveat)}

    @property
    def is_of_a_program(self) -> bool:
        first = self.outcomes[0]
        says_something = any(not isinstance(event, CaseProgress) for event in first.events)
        return not first.events_of(NoProgram) and bool(first.breakdown or says_something)


@dataclass
class _BetweenProcesses:
    """Compares the replicas that several processes hold of one function's results."""

    # A command may run several jobs, one after another, each with a process of each index.
    pids: dict[int, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    held: dict[object, list[HeldShard]] = field(default_factory=dict)
    unequal: list[HeldShard] = field(default_factory=list)  # the first that differ beyond rounding
    rounded: str = ""  # the first leaf whose replicas differ only within rounding

    def take(self, call: WatchedCall) -> None:
        jobs = self.pids[call.call.process]
        job = jobs.setdefault(call.pid, len(jobs))
        for shard in call.outcomes[0].events_of(HeldShard):
            key = (shard.values.step, job, shard.values.name, shard.shard)
            (holders := self.held.setdefault(key, [])).append(shard)
            if not _agree(shard, holders[0]):
                self.unequal = self.unequal or holders
            elif shard.values.digest != holders[0].values.digest:
                self.rounded = self.rounded or shard.values.name
            if len(self.held) > _MOST_SHARDS:
                del self.held[next(iter(self.held))]

    def events(self) -> Iterable[Event]:
        if holders := self.unequal:
            support = [sum(_agree(one, other) for other in holders) for one in holders]
            is_tie = 2 * max(support) <= len(holders)
            odd = [x for x, n in zip(holders, support, strict=True) if is_tie or n < max(support)]
            wrong = tuple(_mismatch(each, holders) for each in odd or holders[-1:])
            leaf, devices = holders[0].values.name, tuple(each.device for each in holders)
            yield from (CaseProgress("judging"), Comparison(leaf, "replicas", devices, wrong))
            yield Divergence(None, "Its replicas differ between processes.", holders[0].is_manual)
        elif self.rounded:
            text = f"the replicas of {self.rounded} differ between processes, perhaps by rounding"
            yield Caveat("weak-reference", text)
        elif self.held and len(self.pids) == 1:
            yield NotTested("its replicas against those of the processes outside this command")


class CommandJudge:
    """Collects and judges the command's calls, in bounded memory however long the command runs."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, int], list[WatchedCall]] = defaultdict(list)
        self._between: dict[str, _BetweenProcesses] = defaultdict(_BetweenProcesses)

    @property
    def calls(self) -> list[WatchedCall]:
        by_process = sorted(self._calls.items(), key=lambda item: item[0][1])
        return [call for _, kept in by_process for call in kept]

    def take(self, call: WatchedCall) -> Iterable[Event]:
        """Records a call, and returns what the comparison between processes shows so far."""
        if not call.is_of_a_program:
            return ()
        self._between[call.id].take(call)
        kept = self._calls[call.id, call.call.process]
        is_new = call.went_wrong or call.caveats.difference(*(each.caveats for each in kept))
        # Calls after a wrong one add no information.
        if (is_new or len(kept) < _MOST_CALLS) and not (kept and kept[-1].went_wrong):
            call.outcomes[0] = replace(call.outcomes[0], log="")
            kept.append(call)
        return self._between[call.id].events()

    def judged(self, machine: Machine) -> list[Judged]:
        by_id: dict[str, list[WatchedCall]] = defaultdict(list)
        for call in self.calls:
            by_id[call.id].append(call)
        # A helper may well be replicated, so "not sharded" is reported only if no program is.
        is_sharded = not all("not-sharded" in own[0].caveats for own in by_id.values())
        return [self._judge(own, machine, is_sharded) for own in by_id.values()]

    def _judge(self, calls: list[WatchedCall], machine: Machine, is_sharded: bool) -> Judged:
        end = next((n for n, call in enumerate(calls) if call.went_wrong), len(calls) - 1)
        events: list[Event] = []
        said: set[Caveat | NotTested] = set()
        for call in calls[: end + 1]:
            for event in call.outcomes[0].events:
                if isinstance(event, (Caveat, NotTested)):
                    if event in said or (
                        is_sharded and getattr(event, "cause", "") == "not-sharded"
                    ):
                        continue
                    said.add(event)
                elif isinstance(event, KeptLeaf) and call.call.process:
                    event = replace(event, name=f"{event.name} in process {call.call.process}")
                events.append(event)
        last = calls[end]
        events += () if last.went_wrong else self._between[last.id].events()
        outcomes = [replace(last.outcomes[0], events=tuple(events)), *last.outcomes[1:]]
        judged = judge_case(last.id, outcomes, sum(call.seconds for call in calls), machine)
        if last.went_wrong and last.call.step > 1:
            at = f"at call {last.call.step:,} of the function"
            found = (replace(each, evidence=(at, *each.evidence)) for each in judged.findings)
            return replace(judged, findings=tuple(found))
        return judged


def _agree(one: HeldShard, other: HeldShard) -> bool:
    a, b = one.values, other.values
    gap = relative_gap(a, b) if a.not_finite == b.not_finite else math.inf
    leeway = replicas.ORDER_OF_SUMS if one.may_round else replicas.NONE
    return a.digest == b.digest or leeway.allows(gap)


def _mismatch(held: HeldShard, holders: Sequence[HeldShard]) -> Mismatch:
    """Only sketches of the replicas are known, so a shard counts as one element."""
    other = next(each for each in holders if not _agree(held, each))
    got, want = (f"a norm of {x.values.norm:.7g} (digest {x.values.digest})" for x in (held, other))
    return Mismatch(held.values.name, held.device, 1, 1, (), got, want, shard=held.shard)
