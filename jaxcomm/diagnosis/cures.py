"""Looks for a change that cures a failure, and proves it. Only workers' environments change."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from jaxcomm.core import catalog, plan
from jaxcomm.core.report import Report
from jaxcomm.core.task import Task, Timing
from jaxcomm.core.topology import Site, avoiding
from jaxcomm.core.trial import Breakdown, Trial
from jaxcomm.diagnosis import speed
from jaxcomm.diagnosis.advice import Treatment
from jaxcomm.diagnosis.blame import Charge
from jaxcomm.diagnosis.evidence import headline
from jaxcomm.diagnosis.history import Case
from jaxcomm.diagnosis.observations import STALLS, Sighting, failures_in
from jaxcomm.diagnosis.remedies import Remedy, remedies

_TREATABLE = ("wrong-result", "compiler-bug", *STALLS)
_TREATABLE_WITHOUT_A_DEVICE = ("shm-too-small",)
# Virtual devices can try several remedies at once, which saves time-outs.
_CPU_BATCH = 5
_COST_TIMING = Timing(smallest=32 << 20, largest=32 << 20, iterations=10)


class CureSearch:
    def __init__(
        self,
        site: Site,
        report: Report,
        case: Case,
        user: Mapping[str, str],
        run: Callable[[list[Task]], Awaitable[list[Trial]]],
    ) -> None:
        """`run` leaves out the tasks that a halt kept from finishing."""
        self._site, self._report, self._case, self._user, self._run = site, report, case, user, run

    async def treat(self, charge: Charge) -> Treatment | None:
        on_devices = charge.cause in _TREATABLE and charge.ground != "no-device"
        if not on_devices and charge.cause not in _TREATABLE_WITHOUT_A_DEVICE:
            return None
        smallest = min(charge.failures, key=_awkwardness)
        if self._case.is_intermittent(smallest):
            return Treatment(intermittent=True)
        task = next(iter(self._clear_of_others(smallest.task, charge)), None)
        if task is None:
            return None
        candidates = self._candidates(smallest, charge)
        size = 1 if self._site.platform == "gpu" else _CPU_BATCH
        treatment = Treatment()
        for batch in (candidates[n : n + size] for n in range(0, len(candidates), size)):
            trials = await self._run([replace(task, changes=remedy.changes) for remedy in batch])
            by_changes = {trial.task.changes: trial for trial in trials}
            for remedy in (remedy for remedy in batch if remedy.changes in by_changes):
                treatment = replace(treatment, tried=(*treatment.tried, remedy))
                trial = by_changes[remedy.changes]
                if self._is_cured(trial, charge):
                    proven = await self._prove(replace(treatment, remedy=remedy), task, charge)
                    if proven.verified or proven.intermittent:
                        return proven
                    treatment = treatment if treatment.remedy else proven
                elif not treatment.traded:
                    treatment = replace(treatment, traded=_trade(remedy, trial, smallest))
        return replace(treatment, cut_short=len(treatment.tried) < len(candidates))

    def _candidates(self, failure: Sighting, charge: Charge) -> list[Remedy]:
        pair = self._report.pair_of(failure.part)
        distance = pair and ("NVLink" if pair.nvlink else pair.distance)
        log = failure.evidence.log if isinstance(failure.evidence, Breakdown) else ""
        warnings = "\n".join(line for line in log.splitlines() if " NCCL INFO " not in line)
        alone = charge.ground == "alone" and not catalog.BY_ID[failure.task.check].moves_only
        # On virtual devices NCCL has no part anywhere, and planted faults react to any setting.
        nccl_matters = self._site.platform == "cpu" or (_uses_nccl(failure.task) and not alone)
        # Other cards run the same program right, so another program would only hide the fault.
        xla_matters = not charge.blames_a_card
        return [
            remedy
            for remedy in remedies(self._user, distance or None, warnings)
            if (nccl_matters if remedy.is_nccls else xla_matters)
        ]

    async def _prove(self, treatment: Treatment, task: Task, charge: Charge) -> Treatment:
        """The case must fail again without the remedy, and the failed checks pass with it."""
        remedy = treatment.remedy
        assert remedy is not None
        # The case runs with it once more too, as one pass could be luck.
        again = [
            replace(each, changes=remedy.changes) for each in (task, *self._failed_tasks(charge))
        ]
        everything = await self._run([task, *again])
        without = [trial for trial in everything if not trial.task.changes]
        trials = [trial for trial in everything if trial.task.changes]
        if without and self._is_cured(without[0], charge):
            return Treatment(tried=treatment.tried, intermittent=True)
        broken = [trial.task for trial in trials if not self._is_cured(trial, charge)]
        controlled = [each for each in broken if not remedy.is_nccls or _on_nccl_alone(each)]
        verified = len(everything) > len(again) and not controlled and again[0] not in broken
        return replace(
            treatment,
            verified=verified,
            still_broken=tuple(dict.fromkeys(each.check for each in broken)),
            cost=await self._cost(remedy) if verified and remedy.is_nccls else None,
        )

    def _is_cured(self, trial: Trial, charge: Charge) -> bool:
        """Wrong values that another culprit explains are not this remedy's concern."""
        others = [set(p) for c in self._case.charges() if c != charge for p in c.culprits]
        return all(
            failure.cause == "wrong-result" and any(set(failure.holders) == o for o in others)
            for failure in failures_in(trial)
        )

    def _failed_tasks(self, charge: Charge) -> list[Task]:
        """All that the charge broke, and of each family one task that it kept from running."""
        parts = [set(part) for part in (*charge.culprits, *charge.suspects)]
        kept_off = {
            catalog.family_of(task.check): task
            for task in self._case.avoided
            if any(part <= set(task.devices) for part in parts)
        }
        tasks = [*(failure.task for failure in charge.failures), *kept_off.values()]
        clear = (each for task in tasks for each in self._clear_of_others(task, charge))
        return plan.in_running_order(dict.fromkeys(clear))

    def _clear_of_others(self, task: Task, charge: Charge) -> list[Task]:
        """The task, steered around the culprits of other charges, but never around its own."""
        others = {part for each in self._case.charges() for part in each.culprits}
        in_the_way = [p for p in others - set(charge.culprits) if set(p) <= set(task.devices)]
        if not in_the_way:
            return [replace(task, purpose="cure")]
        narrowed = plan.narrowed(task, in_the_way, self._site)
        own = [set(part) for part in charge.culprits] or [set()]
        return [
            replace(each, purpose="cure")
            for each in narrowed
            if any(part <= set(each.devices) for part in own)
        ]

    async def _cost(self, remedy: Remedy) -> tuple[float, float] | None:
        """Bandwidth without and with the remedy, on a pair of GPUs that works either way."""
        bad = [part for c in self._case.charges() for part in (*c.culprits, *c.suspects)]
        healthy = max(avoiding(self._site.devices, bad), key=len, default=())[:2]
        if self._site.platform != "gpu" or len(healthy) < 2 or remedy.slows_only_reductions:
            return None
        groups = tuple((device,) for device in healthy)
        task = Task("p2p.timed-transport", groups, purpose="cure", timing=_COST_TIMING)
        trials = await self._run([task, replace(task, changes=remedy.changes)])
        speeds = [min((m.algbw for m in speed.measurements_of(t)), default=0.0) for t in trials]
        return (speeds[0], speeds[1]) if len(speeds) == 2 and all(speeds) else None


def _trade(remedy: Remedy, trial: Trial, before: Sighting) -> str | None:
    """A remedy may turn a hang into silent damage, which the user must hear of."""
    after = failures_in(trial)[0]
    if before.cause == "wrong-result" or after.cause != "wrong-result" or not after.evidence:
        return None
    return (
        f"{remedy} ends the {before.cause}, but values are then wrong: {headline(after.evidence)}"
    )


def _uses_nccl(task: Task) -> bool:
    return catalog.family_of(task.check) not in ("copy", "ordinal")


def _on_nccl_alone(task: Task) -> bool:
    """device_put ignores NCCL's settings, and a pipeline in one process relies on it."""
    is_pipeline = catalog.BY_ID[task.check].function in (
        "pipeline.in_one_process",
        "mixed.pipeline",
    )
    return _uses_nccl(task) and (task.split or not is_pipeline)


def _awkwardness(failure: Sighting) -> tuple[bool, int]:
    """The best case is small, and on the path that NCCL's settings control."""
    off_path = len(failure.devices) > 1 and not _on_nccl_alone(failure.task)
    return (off_path, len(failure.task.devices))
