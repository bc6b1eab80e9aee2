"""Compares what the processes and devices of a command hold in the calls of one function."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jaxcomm.core import replicas
from jaxcomm.core.events import Comparison, Mismatch, NotTested, Outcome
from jaxcomm.core.text import count, name_devices, some
from jaxcomm.core.values import relative_gap
from jaxcomm.core.wire import Event
from jaxcomm.verification.events import (
    HIDDEN,
    CaseProgress,
    Caveat,
    Divergence,
    Fed,
    FedShard,
    HeldShard,
    ProgramCall,
)

MOST_SHARDS = 100_000  # that wait for other processes' replicas
_MOST_BATCHES = 50
_LEAST_BATCHES = 3  # with duplicates, before that counts as a habit


class BetweenProcesses:
    """Finds replicas that differ between processes, and shards of a batch that are alike."""

    def __init__(self) -> None:
        # A command may run several jobs, one after another, each with a process of each index.
        self._pids: dict[int, dict[str, int]] = defaultdict(dict)
        self.held: dict[object, list[HeldShard]] = {}
        # The holders of each leaf that differs beyond rounding, in the first such call.
        self._unequal: dict[str, list[HeldShard]] = {}
        self._first: tuple[int, int] | None = None
        self._rounded = ""  # the first leaf whose replicas differ only within rounding
        self._batches: dict[tuple[int, int], list[FedShard]] = {}
        self._fed: dict[tuple[int, int], tuple[str, ...]] = {}

    def take(self, call: ProgramCall, pid: str, outcome: Outcome) -> None:
        jobs = self._pids[call.process]
        when = (jobs.setdefault(pid, len(jobs)), call.step)
        for shard in outcome.events_of(HeldShard):
            self._take_shard(shard, when)
        for fed in outcome.events_of(Fed):
            if when in self._batches or len(self._batches) < _MOST_BATCHES:
                self._batches.setdefault(when, []).extend(fed.shards)
                self._fed[when] = fed.names

    def _take_shard(self, shard: HeldShard, when: tuple[int, int]) -> None:
        name = shard.values.name
        (holders := self.held.setdefault((when, name, shard.shard), [])).append(shard)
        if not _agree(shard, holders[0]):
            if when != self._first and not self._decisive:
                self._first, self._unequal = when, {}
            if when == self._first:
                self._unequal.setdefault(name, holders)
        elif shard.values.digest != holders[0].values.digest and not shard.values.is_input:
            self._rounded = self._rounded or name
        if len(self.held) > MOST_SHARDS:
            del self.held[next(iter(self.held))]

    @property
    def _decisive(self) -> bool:
        return any(not holders[0].only_explains for holders in self._unequal.values())

    def events(self) -> Iterable[Event]:
        if self._decisive:
            arguments = [each for each in self._unequal.values() if each[0].values.is_input]
            shown = arguments or list(self._unequal.values())
            yield from (CaseProgress("judging"), *map(_comparison, shown))
            remark = "Its replicas differ between processes."
            yield Divergence(None, remark, shown[0][0].is_manual, bool(arguments))
        elif self._rounded:
            text = f"the replicas of {self._rounded} differ between processes, perhaps by rounding"
            yield Caveat("weak-reference", text)
        elif self.held and len(self._pids) == 1:
            yield NotTested("its replicas against those of the processes outside this command")

    def duplicates(self) -> Iterator[Caveat]:
        """Warns of devices that got the same rows in every batch, although the batches changed."""
        # In the first call, the state comes from outside too.
        names = min(self._fed.values(), key=len, default=())
        alike = (batch for when, batch in self._batches.items() if self._fed[when] == names)
        batches = [each for each in alike if len({x.place for x in each}) > 1]
        distinct = {frozenset(shard.digest for shard in batch) for batch in batches}
        if len(distinct) >= _LEAST_BATCHES and (pairs := set.intersection(*map(_twins, batches))):
            text = f"{name_devices(min(pairs))} got the same rows of {some(names, 3)}"
            yield Caveat("duplicate-data", f"{text} in each of {count(len(batches), 'call')}")


def _twins(batch: Sequence[FedShard]) -> set[tuple[int, int]]:
    """Pairs the devices that hold equal values at different places of the batch."""
    firsts: dict[str, FedShard] = {}
    pairs = ((firsts.setdefault(x.digest, x), x) for x in sorted(batch, key=lambda x: x.device))
    return {(first.device, other.device) for first, other in pairs if first.place != other.place}


def _comparison(holders: Sequence[HeldShard]) -> Comparison:
    support = [sum(_agree(one, other) for other in holders) for one in holders]
    is_tie = 2 * max(support) <= len(holders)
    odd = [x for x, n in zip(holders, support, strict=True) if is_tie or n < max(support)]
    wrong = tuple(_mismatch(each, holders) for each in odd or holders[-1:])
    return Comparison(holders[0].values.name, "replicas", tuple(x.device for x in holders), wrong)


def _agree(one: HeldShard, other: HeldShard) -> bool:
    a, b = one.values, other.values
    gap = relative_gap(a, b) if a.not_finite == b.not_finite else math.inf
    leeway = replicas.ORDER_OF_SUMS if one.may_round else replicas.NONE
    return a.digest == b.digest or leeway.allows(gap)


def _mismatch(held: HeldShard, holders: Sequence[HeldShard]) -> Mismatch:
    """Only sketches of the replicas are known, so a shard counts as one element."""
    other = next(each for each in holders if not _agree(held, each))
    got, want = (
        HIDDEN if x.values.is_input else f"a norm of {x.values.norm:.7g}" for x in (held, other)
    )
    return Mismatch(held.values.name, held.device, 1, 1, (), got, want, shard=held.shard)
