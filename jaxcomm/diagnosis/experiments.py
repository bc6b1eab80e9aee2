"""Follows a failure up with experiments, the cheapest first, until one names its culprit."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from jaxcomm.core import catalog, causes, plan
from jaxcomm.core.task import Devices, Link, Task, link
from jaxcomm.core.topology import Topology, pair_rounds
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.diagnosis.observations import Observation
from jaxcomm.engine.cancellation import Cancellation

# The failed check itself is compiled anew for each pair, which is too slow for more.
_MOST_DEVICES_FOR_COSTLY_PAIRS = 16
# Where many parts fail alike with no culprit, looking into more of them adds nothing.
_MOST_EXAMINED_PER_CHECK = 3
_CONTROLS = 3


class FaultLocator:
    """Chooses the experiments that tell a bad device from a bad link, and both from software."""

    def __init__(
        self,
        topology: Topology,
        history: TrialHistory,
        cancellation: Cancellation,
        run: Callable[[list[Task]], Awaitable[object]],
    ) -> None:
        """`run` runs tasks side by side and adds their trials to the history."""
        self._topology, self._history, self._cancellation, self._run = (
            topology,
            history,
            cancellation,
            run,
        )
        self._examined: dict[tuple[str | None, str], set[Devices]] = {}
        self._searched_causes: set[str | None] = set()
        self._confirmed: set[tuple[str, tuple[Devices, ...]]] = set()
        self._narrowed: set[frozenset[Devices]] = set()

    async def follow_up(self, announce: Callable[[], None]) -> None:
        """`announce` is called whenever the culprits so far have been confirmed."""
        while not self._cancellation.reason:
            if tasks := self._confirm_culprits():
                await self._run(tasks)
                continue
            announce()
            if failure := self._next_failure():
                await self._examine(failure)
            elif tasks := self._look_behind_culprits():
                await self._run_new(tasks)
            else:
                return

    def _examined_like(self, failure: Observation) -> set[Devices]:
        return self._examined.setdefault((failure.cause, failure.task.check), set())

    def _next_failure(self) -> Observation | None:
        """The smallest failure that has no culprit and has not been looked into."""
        waiting = [
            failure
            for attribution in self._history.attributions()
            if not attribution.is_settled
            for failure in attribution.failures
            if failure.task.purpose != "probe"
            and failure.part not in self._examined_like(failure)
            and len(self._examined_like(failure)) < _MOST_EXAMINED_PER_CHECK
        ]
        return min(waiting, key=lambda failure: len(failure.devices), default=None)

    async def _examine(self, failure: Observation) -> None:
        self._examined_like(failure).add(failure.part)
        for tasks in self._experiments(failure):
            await self._run_new(tasks)
            if self._cancellation.reason or self._is_settled(failure):
                return
        await self._run([replace(failure.task, purpose="probe")] * _retries(failure))

    def _confirm_culprits(self) -> list[Task]:
        """Repeats each new culprit's failure, and has the ends of a link retry their others.

        A device that fails now and then can look like one bad link.
        """
        tasks: list[Task] = []
        for attribution in self._history.attributions():
            if (
                attribution.culprits
                and (attribution.cause, attribution.culprits) not in self._confirmed
            ):
                self._confirmed.add((attribution.cause, attribution.culprits))
                failure = attribution.failures[0]
                if failure.cause != "hang":
                    tasks += [replace(failure.task, purpose="probe")] * _retries(failure)
                others = [d for d in self._topology.devices if d not in failure.part][:_CONTROLS]
                around = [link(end, other) for end in failure.part for other in others]
                if attribution.basis == "link":
                    tasks += self._probes(failure.task.check, around, failure.task) * 2
        return tasks

    def _is_settled(self, failure: Observation) -> bool:
        return any(c.is_settled and failure in c.failures for c in self._history.attributions())

    def _experiments(self, failure: Observation) -> Iterator[list[Task]]:
        task, involved = failure.task, set(failure.devices)
        singles = [(device,) for device in self._topology.devices]
        # A lone pair is judged against the other links of its ends.
        pairs = [
            pair
            for pairs in pair_rounds(self._topology.devices)
            for pair in pairs
            if len(involved) > 1 and len(involved & set(pair)) >= (1 if len(involved) == 2 else 2)
        ]
        yield self._probes(catalog.DEVICE_PROBE, singles, task)
        over_nccl = (catalog.NCCL_PROBE,) if self._topology.platform.uses_nccl else ()
        for probe in (*catalog.LINK_PROBES, *over_nccl):
            yield from self._on_pairs(probe, pairs, task)
        if failure.cause == "wrong-result" and len(task.devices) > 1:
            yield [plan.rotated(task)]
        if failure.cause not in self._searched_causes:
            self._searched_causes.add(failure.cause)
            yield self._probes(task.check, singles, task)
            if len(involved) <= _MOST_DEVICES_FOR_COSTLY_PAIRS:
                yield from self._on_pairs(task.check, pairs, task)

    def _on_pairs(self, check: str, pairs: list[Link], like: Task) -> Iterator[list[Task]]:
        """Neighbours go first. If all of those hang, waiting for the others would add nothing."""
        neighbours = sorted((p for p in pairs if p[1] == p[0] + 1), key=lambda p: p[0] % 2)
        if len(neighbours) > 2:
            known = len(self._history.observations)
            yield self._probes(check, neighbours, like)
            seen = [s for s in self._history.observations[known:] if len(s.devices) == 2]
            if len(seen) == len(neighbours) and all(causes.of(s.cause).stall for s in seen):
                return
        yield self._probes(check, pairs, like)

    def _probes(self, check: str, subsets: Sequence[Devices], like: Task) -> list[Task]:
        culprits = [
            set(part)
            for attribution in self._history.attributions()
            for part in attribution.culprits
        ]
        clear = [
            replace(self._topology, devices=subset)
            for subset in subsets
            if not any(culprit <= set(subset) for culprit in culprits)
        ]
        row = catalog.BY_ID[check]
        return [
            task for topology in clear for task in plan.tasks_for(row, topology, like.seed, "probe")
        ]

    def _look_behind_culprits(self) -> list[Task]:
        """One fault can hide another, so a failed mesh runs again without the known culprits."""
        attributions = self._history.attributions()
        culprits = frozenset(part for attribution in attributions for part in attribution.culprits)
        if not culprits or culprits in self._narrowed:
            return []
        self._narrowed.add(culprits)
        hidden = {
            catalog.family_of(failure.task.check): failure.task
            for attribution in attributions
            for failure in reversed(attribution.failures)
            if attribution.culprits
            and failure.task.purpose == "check"
            and len(failure.task.devices) > 2
        }
        return [
            t for task in hidden.values() for t in plan.narrowed(task, culprits, self._topology)
        ]

    async def _run_new(self, tasks: list[Task]) -> None:
        """Leaves out what has been tried, and what is known to hang or crash."""
        tried = {(trial.task.check, trial.task.groups) for trial in self._history.trials}
        known = self._history.hazards()
        await self._run(
            [t for t in tasks if (t.check, t.groups) not in tried and not known.in_the_way(t)]
        )


def _retries(failure: Observation) -> int:
    return 1 if failure.cause == "hang" else 2  # each hang costs a time-out
