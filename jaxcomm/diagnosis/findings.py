"""Words each attributed failure as a finding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxcomm.core import catalog, causes
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Breakdown, Device
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Result
from jaxcomm.core.task import Devices, link
from jaxcomm.core.text import name_devices, name_parts, some
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.advice import CureAttempt, add_cure_advice
from jaxcomm.diagnosis.blame import Attribution, blame, link_sides
from jaxcomm.diagnosis.history import TrialHistory
from jaxcomm.diagnosis.observations import Observation
from jaxcomm.diagnosis.speed import LinkSpeed

_INTERMITTENT = ": it is intermittent"
_BASES = {
    "lost": "the driver can no longer reach it",
    "alone": "it fails by itself",
    "all-its-links": "every pair that includes it fails, while other pairs pass",
    "follows-card": "the wrong values follow it when the order of devices is rotated",
    "link": "this pair fails, while each end works without the other",
    "counts": "it fails now and then, and in many tries nothing fails without it",
    "both-clients": "through both XLA and CuPy, whatever the order of the cards",
    "two-way": "when it sends and receives in one group, while each direction works by itself",
    "follows-place": "the error keeps its place in the mesh when the devices change places",
}


def of_attribution(
    attribution: Attribution,
    history: TrialHistory,
    machine: Machine,
    results: Sequence[Result],
    rerun_command: Callable[[str, int], str],
) -> Finding:
    planned = [failure for failure in attribution.failures if failure.task.purpose != "probe"]
    broken = [failure.task.check for failure in planned or attribution.failures]
    # A check also fails when it fails as an experiment.
    failed = {result.id for result in results if result.status == "fail"}
    broken += [each.task.check for each in attribution.failures if each.task.check in failed]
    checks = tuple(dict.fromkeys([broken[0], *(c for c in catalog.BY_ID if c in broken)]))
    # The user's own check comes first, then the experiment that narrowed it down.
    telling = list(dict.fromkeys([*planned[:1], attribution.failures[0]]))
    lines = [line for failure in telling for line in _evidence(failure, failure is telling[0])]
    # A soak keeps no trial that passed, so its counts may be all that shows this.
    in_the_soak = any(r.id in checks and 0 < (r.failures or 0) < (r.tries or 0) for r in results)
    comes_and_goes = attribution.comes_and_goes or in_the_soak
    soak = " --soak 2m" if comes_and_goes and not telling[0].task.timing else ""
    counts = [*_tries(attribution, history), *_soaked(checks, results)]
    if in_the_soak and not any(line.endswith(_INTERMITTENT) for line in counts):
        counts[-1] += _INTERMITTENT
    # The check itself tests less memory than its experiment did.
    again = catalog.BURN_MEMORY if telling[0].task.taken else checks[0]
    found = finding(
        attribution.cause,
        summary_of(attribution, machine),
        **_parts(attribution),
        evidence=(*lines, *counts),
        checks=checks,
        rerun=rerun_command(again, telling[0].task.seed) + soak * (again == checks[0]),
    )
    attempt = history.cure_attempts.get(attribution, CureAttempt())
    return add_cure_advice(
        found, attribution, attempt, history.attributions(), history.observations, machine
    )


def of_slow_links(link_speeds: Sequence[LinkSpeed], machine: Machine) -> list[Finding]:
    """Returns findings for slow links, blamed like any failure with other links as controls."""
    seen = {
        Observation(measured.task, measured.link, "slow" if measured.is_slow else None): measured
        for measured in link_speeds
    }
    found = []
    for attribution in blame(list(seen), len(machine.devices)):
        one_way = {failure.part for failure in attribution.failures if seen[failure].one_way}
        if one_way and not attribution.culprits:  # its other direction is the control
            attribution = replace(attribution, culprits=tuple(sorted(one_way)), suspects=())
        lines = [
            f"link {each.link[0]}-{each.link[1]} over {each.path}: {each}"
            for each in map(seen.__getitem__, attribution.failures[:6])
        ]
        parts = name_parts(attribution.culprits) + _identity(attribution.culprits, machine.devices)
        among = f"among {name_parts(attribution.suspects)}, some are slow"
        summary = f"{parts} is slow" if parts else among
        found.append(finding("slow", summary, "warn", evidence=tuple(lines), **_parts(attribution)))
    return found


def _parts(attribution: Attribution) -> dict[str, Any]:
    return {
        "devices": tuple(part[0] for part in attribution.culprits if len(part) == 1),
        "links": tuple(link(*part) for part in attribution.culprits if len(part) == 2),
        "suspects": tuple(
            part[0] if len(part) == 1 else link(*part) for part in attribution.suspects
        ),
    }


def summary_of(attribution: Attribution, machine: Machine) -> str:
    symptom, devices = causes.of(attribution.cause).symptom or "could not run", machine.devices
    if attribution.basis == "two-way":
        symptom = causes.of(attribution.failures[0].cause).symptom
    if not attribution.blames_a_card and any(each.unordered for each in attribution.failures):
        symptom += ", by a fault of ordering"
    check = min(attribution.failures, key=lambda each: each.task.purpose == "probe").task.check
    if attribution.basis == "link-class":
        between = " and ".join(map(name_devices, link_sides(attribution.culprits) or ()))
        pairs = filter(None, map(machine.pair_of, attribution.culprits))
        paths = "/".join(sorted({pair.distance for pair in pairs if pair.distance}))
        route = f" (path {paths} in nvidia-smi topo)" if paths else ""
        return f"every link between {between}{route} {symptom}, and none within them"
    if attribution.basis == "every-link":
        return f"every link that was tried {symptom}, while no device fails alone"
    if attribution.culprits:
        culprit = name_parts(attribution.culprits) + _identity(attribution.culprits, devices)
        return f"{culprit} {symptom}: {_BASES[attribution.basis]}"
    if attribution.cause == "nccl-bug":
        version = machine.node.nccl.xla.partition(" at ")[0] if machine.node.nccl else "here"
        return f"NCCL {version} {symptom}, {_BASES[attribution.basis]}"
    if attribution.basis == "follows-place":
        return f"{check} {symptom}, and no card is at fault: {_BASES[attribution.basis]}"
    if attribution.suspects:
        suspects = name_parts(attribution.suspects)
        return f"{check} {symptom}; the evidence cannot decide between the software and {suspects}"
    failure = attribution.failures[0]
    where = failure.evidence.phase if isinstance(failure.evidence, Breakdown) else None
    return f"{check} {symptom}" + (f", in phase '{where.name}'" if where else "")


def _identity(parts: Sequence[Devices], devices: Sequence[Device]) -> str:
    """Returns the ordinal, UUID and PCI address of up to two cards, for a technician."""
    cards = [devices[position] for position in sorted({end for part in parts for end in part})]
    names = [f"CUDA:{c.ordinal}, {c.uuid}, PCI {c.pci_address}" for c in cards if c.uuid]
    return f" ({'; '.join(names)})" if 0 < len(names) <= 2 else ""


def _evidence(failure: Observation, in_full: bool) -> list[str]:
    assert failure.evidence is not None
    source = failure.task.check + (" (experiment)" if failure.task.purpose == "probe" else "")
    details = evidence.details(failure.evidence) if in_full else []
    return [f"{source}: {evidence.headline(failure.evidence)}", *(f"  {d}" for d in details)]


def _tries(attribution: Attribution, history: TrialHistory) -> list[str]:
    failure = attribution.failures[0]
    failed, tried = history.tries(failure)
    if tried < 2 or not failure.devices:
        return []
    line = f"{failed} of {tried} tries on {name_devices(failure.part)} failed"
    if failed == tried:
        return [line]
    lines = [line + _INTERMITTENT]
    for culprit in attribution.culprits[:1]:
        failed, tried = history.tries_without(culprit, failure)
        lines += [f"{failed} of {tried} tries without {name_parts([culprit])} failed"] * bool(tried)
    if attribution.tentative:
        lines.append("These are too few failures to rule out chance; --soak gathers more.")
    return lines


def _soaked(checks: Sequence[str], results: Sequence[Result]) -> list[str]:
    results = [result for result in results if result.id in checks and result.failures]
    rates = some(f"{result.id} {result.failures} of {result.tries}" for result in results)
    return [f"failed tries in the soak: {rates}"] if results else []
