"""Plans the checks between nodes in rounds of disjoint groups, and follows their failures up."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from jaxcomm.cluster.history import NodeCase
from jaxcomm.core.options import Options
from jaxcomm.core.task import Purpose, Task
from jaxcomm.core.topology import pair_rounds
from jaxcomm.core.trial import Trial

Group = tuple[int, ...]  # of nodes, by their position
Job = tuple[str, Group]  # a check, and where

# Up to this many nodes, every pair is tried.
_EVERY_PAIR_UP_TO = {"quick": 8, "full": 32}
_PARTNERS = 3
_MOST_FOLLOW_UPS = 24


def link_rounds(nodes: Group, level: str) -> list[list[Group]]:
    """Among many nodes, each meets both its neighbours, and one in each block of 4, 8, 16..."""
    if len(nodes) <= _EVERY_PAIR_UP_TO[level]:
        return [list(pairs) for pairs in pair_rounds(nodes)]
    steps = (1 << bit for bit in range((len(nodes) - 1).bit_length()))
    rounds: list[list[Group]] = [
        [(nodes[n], nodes[n + step]) for n in range(len(nodes) - step) if not n & step]
        for step in steps
    ]
    return [*rounds, [(nodes[n], nodes[n + 1]) for n in range(1, len(nodes) - 1, 2)]]


class AcrossNodes:
    def __init__(
        self,
        case: NodeCase,
        options: Options,
        run: Callable[[Task, Group], Awaitable[Trial]],
        halted: Callable[[], object],
    ) -> None:
        self._case, self._options, self._run, self._halted = case, options, run, halted

    async def check(self, check: str) -> None:
        case = self._case
        if check == "p2p.nodes":
            for pairs in link_rounds(case.usable(), self._options.level):
                usable = set(case.usable())
                await self._planned([(check, pair) for pair in pairs if usable.issuperset(pair)])
                if case.nothing_works():
                    break
        elif len(nodes := case.connected()) > 1 and check == "shard.nodes":
            await self._planned([(check, nodes)])
        elif len(nodes) > 1:
            starts = {*range(0, len(nodes) - 1, 2), len(nodes) - 2}
            await self._planned([(check, nodes[start : start + 2]) for start in sorted(starts)])

    async def _planned(self, jobs: list[Job]) -> None:
        await self._in_rounds(jobs, "check")
        for _ in range(_MOST_FOLLOW_UPS if self._options.diagnose else 0):
            if self._halted() or not (jobs := next(_disjoint(self._experiments()), [])):
                break
            await self._in_rounds(jobs, "probe")

    async def _in_rounds(self, jobs: Iterable[Job], purpose: Purpose) -> None:
        for together in _disjoint(jobs):
            if self._halted():
                return
            tasks = [self._task(check, group, purpose) for check, group in together]
            trials = await asyncio.gather(*map(self._run, tasks, (group for _, group in together)))
            self._case.add_round(zip((group for _, group in together), trials, strict=True))

    def _task(self, check: str, group: Group, purpose: Purpose) -> Task:
        groups = tuple(self._case.nodes[node].devices for node in group)
        return Task(check, groups, self._options.seed, self._options.level, purpose)

    def _experiments(self) -> Iterator[Job]:
        """For each failure without a culprit: its halves, or its ends with known good nodes."""
        case, good = self._case, _Turns(self._case.known_good())
        for check, group in case.unexplained():
            if len(group) > 2:
                half = max(len(group) // 2, 2)
                halves = [(check, group[:half]), (check, group[-max(len(group) - half, 2) :])]
                yield from (job for job in halves if not case.tries(*job))
                continue
            doubtful = [end for end in group if not case.has_passed(check, end)]
            partners = {end: case.partners(check, end) for end in doubtful}
            for end in (end for end in doubtful if len(partners[end]) < _PARTNERS):
                if (other := good.next_but(partners[end] | set(group))) is not None:
                    yield check, (min(end, other), max(end, other))
            if case.tries(check, group) < 2:
                yield check, group


class _Turns:
    """Hands out nodes in turn, so that experiments can run side by side."""

    def __init__(self, nodes: Sequence[int]) -> None:
        self._nodes, self._next = nodes, 0

    def next_but(self, excluded: set[int]) -> int | None:
        for _ in self._nodes:
            self._next += 1
            if (node := self._nodes[self._next % len(self._nodes)]) not in excluded:
                return node
        return None


def _disjoint(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Rounds in which no node has two jobs."""
    waiting = list(dict.fromkeys(jobs))
    while waiting:
        busy: set[int] = set()
        now, later = list[Job](), list[Job]()
        for job in waiting:
            if busy.isdisjoint(job[1]):
                busy.update(job[1])
                now.append(job)
            else:
                later.append(job)
        yield now
        waiting = later
