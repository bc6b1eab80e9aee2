"""The result of a check, from the trials of its tasks."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from jaxcomm.core import catalog, causes
from jaxcomm.core.costs import Cost
from jaxcomm.core.events import Breakdown, Comparison, Facts, Note, Skipped, Trial
from jaxcomm.core.report import Result, Status, Timeline
from jaxcomm.core.values import KeptLeaf
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.observations import cause_of, failures_in, root_breakdown
from jaxcomm.engine import worker_logs

_KEPT = 4
_MOST_TIMELINES, _PHASES_KEPT = 16, 12
MOST_PAIRS = 64 * 63 // 2


def result_of(
    check: str, trials: Iterable[Trial], avoided: str | None = None, unfinished: str | None = None
) -> Result:
    """Returns a check's result. It never passes if `avoided` or `unfinished` gives a reason."""
    own = [
        trial
        for trial in trials
        # An experiment on the avoided part stands in for the task that was left out.
        if trial.task.check == check and (trial.task.purpose != "probe" or avoided)
    ]
    comparisons = [comparison for trial in own for comparison in trial.events_of(Comparison)]
    wrong = [comparison for comparison in comparisons if comparison.mismatches]
    breakdowns = list(filter(None, map(root_breakdown, own)))
    status, detail = _status(own, wrong, breakdowns)
    if status == "pass" and avoided and not unfinished:
        status, detail = "warn", f"passed, but was {avoided}"
    elif status in ("pass", "skip") and (reason := unfinished or avoided):
        status, detail = "skip", reason
    calibrated = [(c.error / c.bound, c) for c in comparisons if c.error is not None and c.bound]
    nearest = max(calibrated, key=lambda entry: entry[0])[1] if calibrated else None
    return Result(
        id=check,
        status=status,
        detail=detail,
        seconds=round(sum(trial.seconds for trial in own), 3),
        devices=tuple(sorted({device for c in comparisons for device in c.devices})),
        comparisons=dict(Counter(comparison.method for comparison in comparisons)),
        error=nearest.error if nearest else None,
        bound=nearest.bound if nearest else None,
        facts=_facts(own),
        wrong=tuple(wrong[:_KEPT]),
        breakdowns=tuple(breakdowns[:_KEPT]),
        digest=_digest(comparisons),
        timelines=next((_timelines(trial) for trial in own if trial.breakdowns), ()),
        pairs=_pairs(check, own),
        values=_values(own),
        costs=tuple({cost.program: cost for t in own for cost in t.events_of(Cost)}.values()),
    )


def _values(trials: list[Trial]) -> tuple[KeptLeaf, ...]:
    """Returns each leaf's first value; later trials repeat it on other devices or seeds."""
    first: dict[object, KeptLeaf] = {}
    for leaf in (leaf for trial in trials for leaf in trial.events_of(KeptLeaf)):
        first.setdefault((leaf.step, leaf.is_input, leaf.name), leaf)
    return tuple(first.values())


def _timelines(trial: Trial) -> tuple[Timeline, ...]:
    groups = trial.task.groups if len(trial.outcomes) > 1 else (trial.task.devices,)
    ranks = zip(groups, trial.outcomes[:_MOST_TIMELINES], strict=False)
    return tuple(Timeline(devices, outcome.phases[-_PHASES_KEPT:]) for devices, outcome in ranks)


def _pairs(check_id: str, trials: list[Trial]) -> dict[str, Status]:
    """Returns the status of each device pair, for a check that runs pair by pair."""
    pairs: dict[str, Status] = {}
    for trial in (trial for trial in trials if len(trial.task.devices) == 2):
        ends, found = _ends(trial), [failure.cause for failure in failures_in(trial)]
        if pairs.get(ends) != "fail" and not any(causes.of(cause).no_verdict for cause in found):
            pairs[ends] = "fail" if found else "pass"
    by_pairs = check_id in catalog.BY_ID and catalog.BY_ID[check_id].by_pairs
    return pairs if by_pairs and len(pairs) <= MOST_PAIRS else {}


def _ends(trial: Trial) -> str:
    return "-".join(map(str, sorted(trial.task.devices)))


def _digest(comparisons: list[Comparison]) -> str | None:
    digests = sorted(comparison.digest for comparison in comparisons if comparison.digest)
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16] if digests else None


def _status(
    trials: list[Trial], wrong: list[Comparison], breakdowns: list[Breakdown]
) -> tuple[Status, str]:
    if wrong:
        return "fail", evidence.headline(wrong[0])
    if breakdowns:
        first = min(breakdowns, key=lambda breakdown: causes.of(cause_of(breakdown)).no_verdict)
        return causes.of(cause_of(first)).status, evidence.headline(first)
    if empty := [trial for trial in trials if not trial.events_of(Comparison)]:
        if all(reasons := [trial.events_of(Skipped) for trial in empty]):
            return "skip", reasons[0][0].reason
        return "error", "the check compared nothing"
    return ("pass", "") if trials else ("skip", "nothing to run")


def _facts(trials: list[Trial]) -> dict[str, Any]:
    """Merges the trials' facts. A later value replaces an earlier one, but dictionaries merge."""
    facts: dict[str, Any] = {}
    told = [{note.key: note.value} for trial in trials for note in trial.events_of(Note)]
    told += [each.saved() for trial in trials for each in trial.events_of(Facts)]
    for key, value in (item for each in told for item in each.items()):
        mergeable = isinstance(facts.get(key), dict) and isinstance(value, dict)
        facts[key] = facts[key] | value if mergeable else value
    for trial in trials:
        paths = worker_logs.nccl_paths("\n".join(outcome.log for outcome in trial.outcomes))
        if paths and len(trial.task.devices) == 2:
            facts.setdefault("nccl paths", {})[_ends(trial)] = paths
    return facts
