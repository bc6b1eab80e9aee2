"""Makes the tasks of experiments, and repeats them when a failure is intermittent."""

import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from jaxcomm.core import catalog, causes, plan
from jaxcomm.core.task import Devices, Task
from jaxcomm.core.topology import Topology
from jaxcomm.diagnosis.blame import Attribution
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.diagnosis.observations import Observation
from jaxcomm.engine.cancellation import Cancellation

SECONDS = 120.0
# By then a part that fails one try in 30 has failed a dozen times, enough even with two devices.
MOST_ROUNDS = 400
_SHARE_OF_THE_TIME_LEFT = 0.8
_FIRST_SECONDS, _FIRST_ROUNDS = 0.5, 4
_HEALTHY_PARTNERS = 3
_MOST_CHECKS = 2
# Runs tasks and adds their trials to the history. It starts none after the given time.
RunUntil = Callable[[list[Task], float], Awaitable[object]]


@dataclass(frozen=True)
class Probes:
    topology: Topology
    history: TrialHistory

    @property
    def of_links(self) -> tuple[str, ...]:
        """Returns the checks that test a link, the cheapest first."""
        over_nccl = (catalog.NCCL_PROBE,) if self.topology.platform.uses_nccl else ()
        return (*catalog.LINK_PROBES, *over_nccl)

    def of_overlap(self, failure: Observation) -> tuple[str, ...]:
        """Returns the checks that tell whether it takes transfers that overlap other work."""
        check = catalog.BY_ID[failure.task.check]
        if not self.topology.platform.uses_nccl or check.nccl == "none":
            return ()
        over_nccl = (catalog.P2P_PAIRS, catalog.TWO_WAY)
        if failure.unordered:
            return over_nccl if check.nccl == "all" else (catalog.USED_AT_ONCE,)
        return over_nccl if causes.of(failure.cause).stall else ()

    def alone(
        self, check: str, devices: Iterable[int], like: Task, spared: Collection[Devices] = ()
    ) -> list[Task]:
        """Returns the check's task on each device alone, omitting culprits unless `spared`."""
        singles = self._clear([(device,) for device in devices], spared)
        parts = like.parts if check == like.check else ()
        task = Task(
            check, (), like.seed, self.topology.level, "probe", parts=parts, taken=like.taken
        )
        return [replace(task, groups=(each,)) for each in singles]

    def of_memory(self, failures: Iterable[Observation], devices: Iterable[int]) -> list[Task]:
        """Returns tests of the memory that the devices had taken when the values went wrong.

        A bad cell spoils only the work that happens to lie on it, so it can look like a bad link.
        """
        taken = {each.taken: each.task for each in failures if each.taken and not each.task.taken}
        if not taken:
            return []
        like = replace(taken[max(taken)], taken=max(taken))
        return self.alone(catalog.MEMORY_PROBE, devices, like)

    def on(self, check: str, subsets: Sequence[Devices], like: Task) -> list[Task]:
        row, within = catalog.BY_ID[check], self.topology
        return [
            task
            for subset in self._clear(subsets, ())
            for task in plan.tasks_for(row, replace(within, devices=subset), like.seed, "probe")
        ]

    def of_nccl(self, like: Task) -> list[Task]:
        """Returns bare collectives on the task's devices: by XLA in two orders, and by CuPy."""
        if not self.topology.platform.uses_nccl or catalog.BY_ID[like.check].nccl == "none":
            return []
        devices = [tuple(sorted(like.devices))]
        by_xla = self.on(catalog.SIZES, devices, like)
        return [*by_xla, *map(plan.rotated, by_xla), *self.on(catalog.SIZES_BY_CUPY, devices, like)]

    def _clear(self, subsets: Sequence[Devices], spared: Collection[Devices]) -> list[Devices]:
        named = (part for each in self.history.attributions() for part in each.culprits)
        culprits = [set(part) for part in named if part not in spared]
        return [subset for subset in subsets if not any(c <= set(subset) for c in culprits)]


class Repeats:
    """Repeats experiments for equal time each, since any of them may show the failure."""

    def __init__(
        self, topology: Topology, history: TrialHistory, cancellation: Cancellation, run: RunUntil
    ) -> None:
        self._topology, self._history, self._cancellation = topology, history, cancellation
        self._run, self._probes = run, Probes(topology, history)
        self._seconds: dict[tuple[str, str], float] = defaultdict(float)  # by cause and check
        self._rounds: Counter[tuple[str, str]] = Counter()
        self._allowed: float | None = None

    async def go_on(self) -> bool:
        """Gives one experiment its turn. Returns whether there was anything left to try."""
        waiting = {
            (attribution.cause, tasks[0].check): tasks
            for attribution in self._history.attributions()
            if attribution.needs_counts
            for tasks in self._experiments(attribution)
            if tasks and self._rounds[attribution.cause, tasks[0].check] < MOST_ROUNDS
        }
        if not waiting:
            return False
        if self._allowed is None:
            self._allowed = min(SECONDS, _SHARE_OF_THE_TIME_LEFT * self._cancellation.remaining)
        if (left := self._allowed - sum(self._seconds.values())) <= 0:
            return False
        key, start = min(waiting, key=self._seconds.__getitem__), time.monotonic()
        tasks = [replace(task, repeat=True) for task in waiting[key]]
        # Turns double in length, as a change of experiment may mean starting new workers.
        turn = min(max(self._seconds[key], _FIRST_SECONDS), left)
        done = self._rounds[key]
        for _ in range(min(max(done, _FIRST_ROUNDS), MOST_ROUNDS - done)):
            await self._run(tasks, start + left)
            self._rounds[key] += 1
            if time.monotonic() >= start + turn or self._cancellation.reason:
                break
        self._seconds[key] += time.monotonic() - start
        return True

    def _experiments(self, attribution: Attribution) -> Iterator[list[Task]]:
        """Yields one round of each experiment. None is larger than the smallest failure so far."""
        size, like = len(attribution.failures[0].devices), attribution.failures[0].task
        smallest = [failure for failure in attribution.failures if len(failure.devices) == size]
        involved = {device for failure in smallest for device in failure.devices}
        checks = list(dict.fromkeys(failure.task.check for failure in smallest))[:_MOST_CHECKS]
        everyone = self._topology.devices
        if size == 1 and involved >= set(everyone):  # none is left for a control
            return
        alone = [catalog.BY_ID[check].like_work_alone for check in checks]
        if size > 1 or not set(alone) <= set(checks):
            alone.insert(0, catalog.DEVICE_PROBE)
        # A tentatively blamed device stays in the experiments; any other culprit is left out.
        spared = attribution.culprits
        for check in dict.fromkeys(alone):
            yield self._probes.alone(check, everyone, like, spared)
        if size > 2 or (size == 2 and _may_single_out({failure.part for failure in smallest})):
            # Where a pair has failed, its own check is the likeliest to fail again.
            order = [*checks, *self._probes.of_links] if size == 2 else [*self._probes.of_links]
            for check in dict.fromkeys([*order, checks[0]]):
                yield self._probes.on(check, self._pairs(involved), like)

    def _pairs(self, involved: set[int]) -> Sequence[Devices]:
        others = [device for device in self._topology.devices if device not in involved]
        return list(combinations(sorted([*involved, *others[:_HEALTHY_PARTNERS]]), 2))


def _may_single_out(pairs: set[Devices]) -> bool:
    """Returns whether one device is in all failing pairs, or one pair shares no end with others."""
    ends = Counter(end for pair in pairs for end in pair)
    return len(pairs) in ends.values() or any(ends[a] == ends[b] == 1 for a, b in pairs)
