"""One result for each function of the user's command, from the calls that were watched."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core.events import Comparison, Fact, Mismatch, NotTested
from jaxcomm.core.node import Machine
from jaxcomm.core.trial import Outcome
from jaxcomm.core.values import KeptLeaf
from jaxcomm.core.wire import Event
from jaxcomm.verification.cases import Judged, judge_case
from jaxcomm.verification.events import CaseProgress, Caveat, Divergence, HeldShard, ProgramCall

_OF_SAVING = ("draft", "not saved")


@dataclass(frozen=True)
class WatchedCall:
    call: ProgramCall
    pid: str
    outcomes: list[Outcome]  # later ones are of the diagnosis
    seconds: float = 0.0

    @property
    def id(self) -> str:
        return f"verify.{self.call.name}"

    @property
    def went_wrong(self) -> bool:
        first = self.outcomes[0]
        return bool(first.breakdown) or any(c.mismatches for c in first.events_of(Comparison))

    def fact(self, key: str) -> str:
        return next((f.value for f in self.outcomes[0].events_of(Fact) if f.key == key), "")

    def caveats(self, *causes: str) -> bool:
        return any(each.cause in causes for each in self.outcomes[0].events_of(Caveat))


def judge_calls(calls: Sequence[WatchedCall], machine: Machine) -> list[Judged]:
    """A helper may well be replicated, so "not sharded" is said only if no program is."""
    examined = [c for c in calls if c.fact("proof") or c.went_wrong or c.caveats("not-replayed")]
    some_are_sharded = not all(call.caveats("not-sharded") for call in examined)
    by_id: dict[str, list[WatchedCall]] = defaultdict(list)
    for call in sorted(calls, key=lambda each: each.call.process):
        by_id[call.id].append(call)
    return [_judge(id_, own, machine, some_are_sharded) for id_, own in by_id.items()]


def _judge(id_: str, calls: list[WatchedCall], machine: Machine, is_sharded: bool) -> Judged:
    """What follows a wrong call says nothing more."""
    end = next((n for n, call in enumerate(calls) if call.went_wrong), len(calls) - 1)
    events: list[Event] = []
    said: set[Caveat | NotTested] = set()
    for call in calls[: end + 1]:
        for event in call.outcomes[0].events:
            if isinstance(event, (Caveat, NotTested)):
                if event in said or (is_sharded and getattr(event, "cause", "") == "not-sharded"):
                    continue
                said.add(event)
            elif isinstance(event, KeptLeaf) and call.call.process:
                event = replace(event, name=f"{event.name} in process {call.call.process}")
            if not (isinstance(event, Fact) and event.key in _OF_SAVING):
                events.append(event)
    last = calls[end]
    events += () if last.went_wrong else _between_processes(calls)
    outcomes = [replace(last.outcomes[0], events=tuple(events)), *last.outcomes[1:]]
    judged = judge_case(id_, outcomes, sum(call.seconds for call in calls), machine)
    if last.went_wrong and last.call.step > 1:
        at = f"at call {last.call.step:,} of the function"
        found = (replace(each, evidence=(at, *each.evidence)) for each in judged.findings)
        return replace(judged, findings=tuple(found))
    return judged


def _between_processes(calls: list[WatchedCall]) -> Iterator[Event]:
    """A command may run several jobs, one after another, each with a process of each index."""
    pids: dict[int, list[str]] = defaultdict(list)
    copies: dict[object, list[HeldShard]] = defaultdict(list)
    for call in calls:
        known = pids[call.call.process]
        known += [call.pid] * (call.pid not in known)
        for held in call.outcomes[0].events_of(HeldShard):
            copies[held.step, known.index(call.pid), held.leaf, held.shard].append(held)
    if copies and len(pids) == 1:
        yield NotTested("its replicas against those of the processes outside this command")
    for holders in copies.values():
        (usual, most), *others = Counter(each.digest for each in holders).most_common()
        leaf, devices = holders[0].leaf, tuple(each.device for each in holders)
        if others and not holders[0].exact:
            yield Caveat("weak-reference", f"the copies of {leaf} differ between processes")
            return
        if others:
            odd = [each for each in holders if each.digest != usual or others[0][1] == most]
            unequal = tuple(_mismatch(each, holders) for each in odd)
            yield from (CaseProgress("judging"), Comparison(leaf, "replicas", devices, unequal))
            yield Divergence(None, "Its copies differ between processes.", holders[0].is_manual)
            return


def _mismatch(held: HeldShard, holders: list[HeldShard]) -> Mismatch:
    """Only digests are known of the copies, so a shard counts as one element."""
    other = next(each.digest for each in holders if each.digest != held.digest)
    got, want = f"digest {held.digest}", f"digest {other}"
    return Mismatch(held.leaf, held.device, 1, 1, (), got, want, shard=held.shard)
