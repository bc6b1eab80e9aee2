"""Follows up a failure with experiments, the cheapest first, until one names its culprit."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice

from jaxcomm.core import catalog, causes, plan
from jaxcomm.core.task import Devices, Link, Task, link
from jaxcomm.core.topology import Topology, pair_rounds
from jaxcomm.diagnosis.blame import Attribution
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.diagnosis.observations import Observation
from jaxcomm.diagnosis.probes import Probes, Repeats, RunUntil
from jaxcomm.engine.cancellation import Cancellation

# The failed check itself is compiled anew for each pair, which is too slow for more.
_MOST_DEVICES_FOR_COSTLY_PAIRS = 16
# Where many parts fail alike with no culprit, looking into more of them adds nothing.
_MOST_EXAMINED_PER_CHECK = 3
_CONTROLS, _TRIES_OF_CONTROLS = 3, 6


class FaultLocator:
    """Chooses the experiments that tell a bad device from a bad link, and both from software."""

    def __init__(
        self, topology: Topology, history: TrialHistory, cancellation: Cancellation, run: RunUntil
    ) -> None:
        self._topology, self._history, self._cancellation = topology, history, cancellation
        self._run_until = run
        self._probes = Probes(topology, history)
        self._repeats = Repeats(topology, history, cancellation, run)
        self._examined: dict[tuple[str | None, str], set[Devices]] = {}
        self._searched_causes: set[str | None] = set()
        self._confirmed: set[tuple[str, tuple[Devices, ...]]] = set()
        self._filled: dict[Devices, int] = {}  # bytes of each card that have been tested
        self._narrowed: set[frozenset[Devices]] = set()

    async def follow_up(self, announce: Callable[[], None]) -> None:
        """Runs experiments, and calls `announce` whenever the culprits so far are confirmed."""
        while not self._cancellation.reason:
            if tasks := self._confirm_culprits():
                await self._run(tasks)
                continue
            if await self._repeats.go_on():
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
        """Returns the smallest failure that has no culprit and has not been examined."""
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
        could_repeat = not self._attribution_of(failure).needs_counts
        for tasks in self._experiments(failure):
            await self._run_new(tasks)
            attribution = self._attribution_of(failure)
            if self._cancellation.reason or attribution.is_settled:
                return
            if could_repeat and attribution.needs_counts:
                self._examined_like(failure).remove(failure.part)  # until the repeats are over
                return
        smallest = self._attribution_of(failure).failures[0]
        await self._run(_again(smallest, 1 if failure.cause == "hang" else 2))

    def _attribution_of(self, failure: Observation) -> Attribution:
        return next(each for each in self._history.attributions() if failure in each.failures)

    def _confirm_culprits(self) -> list[Task]:
        tasks: list[Task] = []
        for attribution in self._history.attributions():
            ends = [end for part in attribution.culprits if part[1:] for end in part]
            cards = ends if attribution.culprits else self._twins_in_doubt(attribution)
            if tests := self._of_memory(attribution, cards):
                return [*tasks, *tests]
            named = (attribution.cause, attribution.culprits)
            accuses = attribution.culprits or attribution.basis == "two-way"
            if accuses and attribution.basis != "lost" and named not in self._confirmed:
                self._confirmed.add(named)
                tasks += [] if attribution.comes_and_goes else self._confirmation(attribution)
        return tasks

    def _twins_in_doubt(self, attribution: Attribution) -> Iterator[int]:
        """Yields controls for the cards that failed a test of memory."""
        failed = {d for each in attribution.failures if each.task.taken for d in each.devices}
        usable = set(self._topology.devices)
        for twins in self._topology.capabilities or (self._topology.devices,):
            if not failed.isdisjoint(twins):
                yield from sorted(usable.intersection(twins))[: _CONTROLS + 1]

    def _of_memory(self, attribution: Attribution, devices: Iterable[int]) -> list[Task]:
        """Returns the tests of memory that these devices have not had yet, at that size."""
        wanted = self._probes.of_memory(attribution.failures, sorted(set(devices)))
        tests = [test for test in wanted if test.taken > self._filled.get(test.devices, 0)]
        self._filled.update({test.devices: test.taken for test in tests})
        return tests

    def _confirmation(self, attribution: Attribution) -> list[Task]:
        """Repeats a culprit's failure, and its controls.

        After one try each, a device that fails now and then looks like a bad link, and software
        that does looks like a bad device.
        """
        if attribution.basis == "two-way":  # a link that stalls now and then could look the same
            failure = next(f for f in attribution.failures if f.task.check == catalog.TWO_WAY)
            by_turns = self._probes.on(catalog.P2P_PAIRS, [failure.part], failure.task)
            return [*by_turns * _CONTROLS, *_again(failure, 2)]
        # Of the failures of the smallest part, that of the smallest task is the cheapest to repeat.
        alike = (each for each in attribution.failures if each.part == attribution.failures[0].part)
        failure = min(alike, key=lambda each: len(each.task.devices))
        if failure.task.taken and failure.physical:  # the right blocks of memory were controls
            return _again(failure, 1)
        cause = causes.of(attribution.cause)
        like, alone = failure.task, catalog.BY_ID[failure.task.check].like_work_alone
        others = [d for d in self._topology.devices if d not in failure.part][:_CONTROLS]
        controls: list[Task] = []
        if attribution.basis == "link":
            for end in failure.part:
                around = self._probes.on(like.check, [link(end, n) for n in others], like)
                controls += islice(cycle(around), _TRIES_OF_CONTROLS)
            controls += self._untried(self._probes.alone(alone, failure.part, like))
        elif attribution.basis in ("all-its-links", "link-class"):
            works = {each.work for each in attribution.failures if len(each.devices) == 2}
            passed = (x for x in self._history.observations if x.work in works and not x.cause)
            tried = dict.fromkeys(replace(each.task, purpose="probe") for each in passed)
            controls += islice(cycle(tried), _TRIES_OF_CONTROLS)
        elif attribution.basis == "alone" and not cause.dead_card:
            controls += islice(cycle(self._probes.alone(alone, others, like)), _TRIES_OF_CONTROLS)
        if failure.cause == "hang":  # each try costs a timeout, and the hang has already recurred
            times = 2 if attribution.basis == "link" else 0
        else:
            times = 3 if controls else 2
        tasks = [*_again(failure, times), *controls]
        return [replace(task, repeat=not cause.dead_card) for task in tasks]

    def _experiments(self, failure: Observation) -> Iterator[list[Task]]:
        task, involved, everyone = failure.task, set(failure.devices), self._topology.devices
        alone = catalog.BY_ID[task.check].like_work_alone
        is_wrong = causes.of(failure.cause).wrong_values
        # A lone pair is judged against the other links of its ends.
        pairs = [
            pair
            for pairs in pair_rounds(everyone)
            for pair in pairs
            if len(involved) > 1 and len(involved & set(pair)) >= (1 if len(involved) == 2 else 2)
        ]
        yield self._probes.alone(catalog.DEVICE_PROBE, everyone, task)
        # Wrong values more often come from a card, and hangs from a link.
        if is_wrong:
            yield self._probes.alone(alone, everyone, task)
        for probe in (*self._probes.of_links, *self._probes.of_overlap(failure)):
            yield from self._on_pairs(probe, pairs, task)
        yield self._probes.alone(alone, everyone, task)
        if is_wrong and len(task.devices) > 1:
            yield self._probes.of_nccl(task)
            yield [plan.rotated(task)]
            yield self._of_memory(self._attribution_of(failure), involved)
        # What follows is costly, and tells little if the failure is intermittent: retry it first.
        yield [replace(each, repeat=True) for each in _again(failure, 1)]
        if failure.cause not in self._searched_causes:
            self._searched_causes.add(failure.cause)
            yield self._probes.on(task.check, [(device,) for device in everyone], task)
            if len(involved) <= _MOST_DEVICES_FOR_COSTLY_PAIRS:
                yield from self._on_pairs(task.check, pairs, task)

    def _on_pairs(self, check: str, pairs: list[Link], like: Task) -> Iterator[list[Task]]:
        """Yields neighbouring pairs first, and the other pairs unless all of those stalled."""
        neighbours = sorted((p for p in pairs if p[1] == p[0] + 1), key=lambda p: p[0] % 2)
        if len(neighbours) > 2:
            known = len(self._history.observations)
            yield self._probes.on(check, neighbours, like)
            seen = [s for s in self._history.observations[known:] if len(s.devices) == 2]
            if len(seen) == len(neighbours) and all(causes.of(s.cause).stall for s in seen):
                return
        yield self._probes.on(check, pairs, like)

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

    async def _run(self, tasks: list[Task]) -> None:
        await self._run_until(tasks, math.inf)

    async def _run_new(self, tasks: list[Task]) -> None:
        """Runs the tasks, except those already tried or known to hang or crash."""
        known = self._history.hazards()
        await self._run([task for task in self._untried(tasks) if not known.in_the_way(task)])

    def _untried(self, tasks: list[Task]) -> list[Task]:
        tried = {_identity(trial.task) for trial in self._history.trials}
        return [task for task in tasks if task.repeat or _identity(task) not in tried]


def _identity(task: Task) -> tuple[object, ...]:
    return (task.check, task.groups, task.seed, task.taken)


def _again(failure: Observation, times: int) -> list[Task]:
    return [replace(failure.task, purpose="probe")] * times
