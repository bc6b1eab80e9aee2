"""Looks for a change that cures a failure, and proves it. Only workers' environments change."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from jaxcomm.core import catalog, causes, plan
from jaxcomm.core.events import Breakdown, Trial
from jaxcomm.core.node import Machine
from jaxcomm.core.task import Task, Timing
from jaxcomm.core.topology import Topology, avoiding
from jaxcomm.diagnosis import speed
from jaxcomm.diagnosis.advice import CureAttempt, Remedy, remedies
from jaxcomm.diagnosis.blame import Attribution
from jaxcomm.diagnosis.evidence import headline
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.diagnosis.observations import Observation, failures_in

_BUSY_AT_ONCE = 4
_COST_TIMING = Timing(smallest=32 << 20, largest=32 << 20, iterations=10)


class CureSearch:
    """Tries remedies on the smallest failing task, and proves the first that works."""

    def __init__(
        self,
        topology: Topology,
        machine: Machine,
        history: TrialHistory,
        user: Mapping[str, str],
        run: Callable[[list[Task]], Awaitable[list[Trial]]],
        try_everything: bool = False,
    ) -> None:
        """The `run` callback leaves out the tasks that a cancellation kept from finishing.

        With `try_everything`, NCCL's settings are tried even on a platform without NCCL.
        """
        self._try_everything = try_everything
        self._topology, self._machine, self._history = topology, machine, history
        self._user, self._run = user, run

    async def find_cure(self, attribution: Attribution) -> CureAttempt | None:
        cause = causes.of(attribution.cause)
        on_devices = (cause.wrong_values or cause.stall) and attribution.basis != "no-device"
        if not on_devices and not cause.curable_on_the_host:
            return None
        smallest = min(attribution.failures, key=_awkwardness)
        if attribution.comes_and_goes or self._history.is_intermittent(smallest):
            return CureAttempt(intermittent=True)
        task = next(iter(self._clear_of_others(smallest.task, attribution)), None)
        if task is None:
            return None
        candidates = self._candidates(smallest, attribution)
        size = self._topology.platform.remedies_at_once
        # Only tries that hang cost nothing side by side.
        size = size if attribution.cause == "hang" else min(size, _BUSY_AT_ONCE)
        attempt = CureAttempt()
        for batch in (candidates[n : n + size] for n in range(0, len(candidates), size)):
            # Beside them, the control shows that the fault is still there while they pass.
            tries = [replace(task, changes=remedy.changes) for remedy in batch]
            trials = await self._run([*tries, *[task] * (size > 1)])
            control = [trial for trial in trials if not trial.task.changes]
            by_changes = {trial.task.changes: trial for trial in trials}
            for remedy in (remedy for remedy in batch if remedy.changes in by_changes):
                attempt = replace(attempt, tried=(*attempt.tried, remedy))
                trial = by_changes[remedy.changes]
                if self._is_cured(trial, attribution):
                    tried = replace(attempt, remedy=remedy)
                    proven = await self._prove(tried, task, attribution, control)
                    if proven.verified or proven.intermittent:
                        return proven
                    attempt = attempt if attempt.remedy else proven
                elif not attempt.traded:
                    attempt = replace(attempt, traded=_trade(remedy, trial, smallest))
        return replace(attempt, cut_short=len(attempt.tried) < len(candidates))

    def _candidates(self, failure: Observation, attribution: Attribution) -> list[Remedy]:
        pair = self._machine.pair_of(failure.part)
        distance = pair and ("NVLink" if pair.nvlink else pair.distance)
        log = failure.evidence.log if isinstance(failure.evidence, Breakdown) else ""
        warnings = "\n".join(line for line in log.splitlines() if " NCCL INFO " not in line)
        check = catalog.BY_ID[failure.task.check]
        alone = attribution.basis == "alone" and not check.moves_only
        nccl_matters = self._try_everything
        if self._topology.platform.uses_nccl:
            nccl_matters = check.nccl != "none" and not alone
        # Other cards run the same program right, so another program would only hide the fault.
        xla_matters = not attribution.blames_a_card
        return [
            remedy
            for remedy in remedies(self._user, distance or None, warnings)
            if (nccl_matters if remedy.is_nccls else xla_matters)
        ]

    async def _prove(
        self, attempt: CureAttempt, task: Task, attribution: Attribution, control: list[Trial]
    ) -> CureAttempt:
        """Verifies a remedy: the task must fail without it, and the failed checks pass with it."""
        remedy = attempt.remedy
        assert remedy is not None
        # The task runs with it once more too, as one pass could be luck.
        again = [
            replace(each, changes=remedy.changes)
            for each in (task, *self._failed_tasks(attribution))
        ]
        everything = [*control, *await self._run([*[task] * (not control), *again])]
        without = [trial for trial in everything if not trial.task.changes]
        trials = [trial for trial in everything if trial.task.changes]
        broken = [trial.task for trial in trials if not self._is_cured(trial, attribution)]
        # One task has then both passed and failed under the same settings.
        if again[0] in broken or (without and self._is_cured(without[0], attribution)):
            return CureAttempt(tried=attempt.tried, intermittent=True)
        controlled = [each for each in broken if not remedy.is_nccls or _on_nccl_alone(each)]
        verified = len(everything) > len(again) and not controlled
        return replace(
            attempt,
            verified=verified,
            still_broken=tuple(dict.fromkeys(each.check for each in broken)),
            cost=await self._cost(remedy) if verified and remedy.is_nccls else None,
        )

    def _is_cured(self, trial: Trial, attribution: Attribution) -> bool:
        """Returns whether the trial passed, ignoring wrong values that another culprit explains."""
        others = [
            set(p) for c in self._history.attributions() if c != attribution for p in c.culprits
        ]
        return all(
            failure.cause == "wrong-result" and any(set(failure.wrong_devices) == o for o in others)
            for failure in failures_in(trial)
        )

    def _failed_tasks(self, attribution: Attribution) -> list[Task]:
        """Returns all tasks that the fault broke, and per family one that it kept from running."""
        parts = [set(part) for part in (*attribution.culprits, *attribution.suspects)]
        kept_off = {
            catalog.family_of(task.check): task
            for task in self._history.avoided
            if any(part <= set(task.devices) for part in parts)
        }
        whole = (replace(failure.task, parts=()) for failure in attribution.failures)
        tasks = [*whole, *kept_off.values()]
        clear = (each for task in tasks for each in self._clear_of_others(task, attribution))
        return plan.in_running_order(dict.fromkeys(clear))

    def _clear_of_others(self, task: Task, attribution: Attribution) -> list[Task]:
        """Narrows the task to avoid the culprits of other failures, but never its own."""
        others = {part for each in self._history.attributions() for part in each.culprits}
        in_the_way = [p for p in others - set(attribution.culprits) if set(p) <= set(task.devices)]
        if not in_the_way:
            return [replace(task, purpose="cure", repeat=False)]
        narrowed = plan.narrowed(task, in_the_way, self._topology)
        own = [set(part) for part in attribution.culprits] or [set()]
        return [
            replace(each, purpose="cure")
            for each in narrowed
            if any(part <= set(each.devices) for part in own)
        ]

    async def _cost(self, remedy: Remedy) -> tuple[float, float] | None:
        """Measures bandwidth without and with the remedy, on a healthy pair of GPUs."""
        bad = [part for c in self._history.attributions() for part in (*c.culprits, *c.suspects)]
        healthy = max(avoiding(self._topology.devices, bad), key=len, default=())[:2]
        if (
            not self._topology.platform.uses_nccl
            or len(healthy) < 2
            or remedy.slows_only_collectives
        ):
            return None
        groups = tuple((device,) for device in healthy)
        task = Task(catalog.COST_PROBE, groups, purpose="cure", timing=_COST_TIMING)
        trials = await self._run([task, replace(task, changes=remedy.changes)])
        speeds = [min((m.algbw for m in speed.measurements_of(t)), default=0.0) for t in trials]
        return (speeds[0], speeds[1]) if len(speeds) == 2 and all(speeds) else None


def _trade(remedy: Remedy, trial: Trial, before: Observation) -> str | None:
    """Returns a warning if the remedy turned a failure such as a hang into wrong values."""
    after = failures_in(trial)[0]
    if before.cause == "wrong-result" or after.cause != "wrong-result" or not after.evidence:
        return None
    return (
        f"{remedy} ends the {before.cause}, but values are then wrong: {headline(after.evidence)}"
    )


def _on_nccl_alone(task: Task) -> bool:
    """Returns whether the task uses only NCCL. device_put ignores NCCL's settings."""
    return task.split or catalog.BY_ID[task.check].nccl == "all"


def _awkwardness(failure: Observation) -> tuple[bool, int]:
    """Ranks failures for trying cures: on a path that NCCL's settings control, then small."""
    off_path = len(failure.devices) > 1 and not _on_nccl_alone(failure.task)
    return (off_path, len(failure.task.devices))
