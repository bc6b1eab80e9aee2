"""The report of jaxcomm inventory, for a node that was surveyed or read from a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxcomm.core import catalog, conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.node import Machine, Node
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.text import count
from jaxcomm.core.trial import Breakdown
from jaxcomm.node import host
from jaxcomm.node.rules import cards, driver, saved, vetting


def report_of(
    invocation: Invocation,
    node: Node,
    failed_survey: Breakdown | None = None,
    cancelled: str | None = None,
    seconds: float = 0.0,
    expected: int | None = None,
) -> Report:
    judged = vetting.vet(node, (*vetting.RULES, vetting.MODELS_RULE))
    host.add_failed_survey(judged, node, failed_survey)
    on_devices = [*saved.vet_jax(node), *(() if expected is None else _against(expected, node))]
    if on_devices or expected is not None:
        judged.add(catalog.DEVICES_FOUND, on_devices)
    results = sorted(judged.results, key=lambda result: list(catalog.BY_ID).index(result.id))
    gaps = [*vetting.unknowns(node), "No program was run: use jaxcomm check."]
    if not node.gpus:
        gaps.insert(0, f"No GPU was {'examined' if driver.gpus_present(node) else 'found'}.")
    machine = Machine(node=node, versions=node.saved.versions if node.saved else {})
    report = conclusion.conclude(
        invocation, machine, results, judged.findings, cancelled, not_tested=gaps, seconds=seconds
    )
    has_failed = any(result.status in ("fail", "error") for result in results)
    caveat = None if has_failed or cancelled else _caveat(node, results)
    return replace(report, summary=f"{caveat}; {report.summary}") if caveat else report


def _caveat(node: Node, results: Sequence[Result]) -> str | None:
    """What a count of passed checks would hide."""
    if not node.gpus:
        return "no GPU examined" if driver.gpus_present(node) else "no GPU found"
    if not node.saved:
        return None
    known = sum(not cards.says_nothing_of_health(gpu) for gpu in node.gpus)
    if known < (total := max(len(node.gpus), node.driver.cards or 0)):
        return f"health known of only {known} of {total} GPUs" if known else "GPU health unknown"
    is_open = any((result.id, result.status) == (catalog.ONE_MODEL, "skip") for result in results)
    return "mixing unknown" if is_open else None


def _against(expected: int, node: Node) -> Iterator[Finding]:
    usable = sum(not (gpu.lost or gpu.hidden_from_cuda) for gpu in node.gpus)
    summary = f"{count(usable, 'GPU')} can be used, against --expect-gpus {expected}"
    if usable < expected:
        yield finding("missing-gpu", summary)
    elif usable > expected:
        yield finding("extra-gpu", summary, "warn")
