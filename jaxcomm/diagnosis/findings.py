"""Words each charge as a finding."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxcomm.core import catalog
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Device
from jaxcomm.core.report import Finding, Report
from jaxcomm.core.task import Devices, link
from jaxcomm.core.text import name_devices, name_parts, some
from jaxcomm.core.trial import Breakdown
from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.advice import Treatment, told
from jaxcomm.diagnosis.blame import Charge, blame, link_sides
from jaxcomm.diagnosis.history import Case
from jaxcomm.diagnosis.observations import Sighting
from jaxcomm.diagnosis.speed import Pace

_SYMPTOMS = {
    "wrong-result": "gives wrong values",
    "compiler-bug": "gives wrong values",
    "hang": "hangs",
    "crash": "crashes its worker",
    "runtime-error": "raises an error",
    "nccl-cuda-error": "fails in NCCL",
    "ecc-error": "has an uncorrectable memory error",
    "gpu-lost": "is lost",
    "slow": "is slow",
    "out-of-memory": "runs out of memory",
    "mixed-gpu-models": "is refused by XLA",
    "not-sharded": "is not sharded as asked",
    "output-flood": "floods its log",
}
_GROUNDS = {
    "alone": "it fails by itself",
    "all-its-links": "every pair that holds it fails, while other pairs pass",
    "follows-card": "the wrong values follow it when the order of devices is rotated",
    "link": "this pair fails, while each end works without the other",
    "follows-place": "the error keeps its place in the mesh when the devices change places",
}


def of_charge(
    charge: Charge, case: Case, report: Report, rerun_command: Callable[[str, int], str]
) -> Finding:
    planned = [failure for failure in charge.failures if failure.task.purpose != "probe"]
    broken = [failure.task.check for failure in planned or charge.failures]
    # A check also fails when it fails as an experiment.
    failed = {result.id for result in report.results if result.status == "fail"}
    broken += [failure.task.check for failure in charge.failures if failure.task.check in failed]
    checks = tuple(dict.fromkeys([broken[0], *(c for c in catalog.BY_ID if c in broken)]))
    # The user's own check comes first, then the experiment that narrowed it down.
    telling = list(dict.fromkeys([*planned[:1], charge.failures[0]]))
    lines = [line for failure in telling for line in _evidence(failure, failure is telling[0])]
    found = finding(
        charge.cause,
        summary_of(charge, report),
        **_parts(charge),
        evidence=(*lines, *_tries(charge.failures[0], case), *_soaked(checks, report)),
        checks=checks,
        rerun=rerun_command(checks[0], telling[0].task.seed),
    )
    treatment = case.treatments.get(charge, Treatment())
    return told(found, charge, treatment, case.charges(), case.sightings, report)


def of_slow_links(paces: Sequence[Pace], report: Report) -> list[Finding]:
    """Slow links are blamed like any other failure, with the other links for controls."""
    seen = {
        Sighting(pace.task, pace.link, "slow" if pace.is_slow else None): pace for pace in paces
    }
    found = []
    for charge in blame(list(seen), len(report.devices)):
        lines = [
            f"link {pace.link[0]}-{pace.link[1]} over {pace.path}: {pace.speed / 1e9:.3g} GB/s at "
            f"best, measured again; the median of its kind is {(pace.usual or 0) / 1e9:.3g}"
            for pace in map(seen.__getitem__, charge.failures[:6])
        ]
        parts = name_parts(charge.culprits) + _identity(charge.culprits, report.devices)
        summary = (
            f"{parts} is slow" if parts else f"among {name_parts(charge.suspects)}, some are slow"
        )
        found.append(finding("slow", summary, "warn", evidence=tuple(lines), **_parts(charge)))
    return found


def _parts(charge: Charge) -> dict[str, Any]:
    return {
        "devices": tuple(part[0] for part in charge.culprits if len(part) == 1),
        "links": tuple(link(*part) for part in charge.culprits if len(part) == 2),
        "suspects": tuple(part[0] if len(part) == 1 else link(*part) for part in charge.suspects),
    }


def summary_of(charge: Charge, report: Report) -> str:
    symptom, devices = _SYMPTOMS.get(charge.cause, "could not run"), report.devices
    check = min(charge.failures, key=lambda failure: failure.task.purpose == "probe").task.check
    if charge.ground == "link-class":
        between = " and ".join(map(name_devices, link_sides(charge.culprits) or ()))
        pairs = filter(None, map(report.pair_of, charge.culprits))
        paths = "/".join(sorted({pair.distance for pair in pairs if pair.distance}))
        route = f" (path {paths} in nvidia-smi topo)" if paths else ""
        return f"every link between {between}{route} {symptom}, and none within them"
    if charge.ground == "every-link":
        return f"every link that was tried {symptom}, while no device fails alone"
    if charge.culprits:
        culprit = name_parts(charge.culprits) + _identity(charge.culprits, devices)
        return f"{culprit} {symptom}: {_GROUNDS[charge.ground]}"
    if charge.ground == "follows-place":
        return f"{check} {symptom}, and no card is at fault: {_GROUNDS[charge.ground]}"
    if charge.suspects:
        suspects = name_parts(charge.suspects)
        return f"{check} {symptom}; the evidence cannot decide between the software and {suspects}"
    failure = charge.failures[0]
    where = failure.evidence.phase if isinstance(failure.evidence, Breakdown) else None
    return f"{check} {symptom}" + (f", in phase '{where.name}'" if where else "")


def _identity(parts: Sequence[Devices], devices: Sequence[Device]) -> str:
    """What a technician needs to find the cards."""
    cards = [devices[position] for position in sorted({end for part in parts for end in part})]
    names = [f"CUDA:{c.ordinal}, {c.uuid}, PCI {c.pci_address}" for c in cards if c.uuid]
    return f" ({'; '.join(names)})" if 0 < len(names) <= 2 else ""


def _evidence(failure: Sighting, in_full: bool) -> list[str]:
    assert failure.evidence is not None
    source = failure.task.check + (" (experiment)" if failure.task.purpose == "probe" else "")
    details = evidence.details(failure.evidence) if in_full else []
    return [f"{source}: {evidence.headline(failure.evidence)}", *(f"  {d}" for d in details)]


def _tries(failure: Sighting, case: Case) -> list[str]:
    failed, tried = case.tries(failure)
    if tried < 2 or not failure.devices:
        return []
    intermittent = ": it is intermittent" if failed < tried else ""
    return [f"{failed} of {tried} tries on {name_devices(failure.part)} failed{intermittent}"]


def _soaked(checks: Sequence[str], report: Report) -> list[str]:
    results = [result for result in report.results if result.id in checks and result.failures]
    rates = some(f"{result.id} {result.failures} of {result.tries}" for result in results)
    return [f"failed tries in the soak: {rates}"] if results else []
