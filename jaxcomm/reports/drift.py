"""How nodes differ that ought to be alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from jaxcomm.core import catalog, platforms
from jaxcomm.core.causes import finding
from jaxcomm.core.redaction import redacted
from jaxcomm.core.report import Finding, NodeSummary, Report, Result
from jaxcomm.core.speed import shares_of_usual
from jaxcomm.core.text import clip, count, some

_ABSENT = "(none)"
_VALUES_SHOWN = 5
_SLOW_SHARE, _LEAST_NODES_TO_TELL_SLOW = 0.5, 3


def traits_of(report: Report) -> dict[str, str]:
    if report.nodes:  # a whole cluster, whose nodes have been compared already
        return {}
    names = [device.model for device in report.devices] or [gpu.name for gpu in report.gpus]
    models = ", ".join(f"{number} x {name}" for name, number in sorted(Counter(names).items()))
    in_files = report.host.nccl_settings.values() if report.host else ()
    settings = {k: v for each in (*in_files, report.environment) for k, v in each.items()}
    traits = {
        **report.versions,
        "driver": report.driver.version,
        "NCCL": report.nccl.cupy.partition(" at ")[0] if report.nccl and report.gpus else None,
        "devices": models,
        # A log file is often named after its node.
        **{
            k: v
            for k, v in settings.items()
            if k.startswith(("NCCL_", "XLA_FLAGS")) and "_FILE" not in k
        },
    }
    return redacted({name: value for name, value in traits.items() if value})


def findings(nodes: Sequence[NodeSummary]) -> list[Finding]:
    """One for each set of outliers, with all that sets them apart."""
    known = [node for node in nodes if node.traits]
    by_outliers: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for trait in dict.fromkeys(trait for node in known for trait in node.traits):
        holders: dict[str, list[str]] = defaultdict(list)
        for node in known:
            holders[node.traits.get(trait, _ABSENT)].append(node.name)
        camps = sorted(holders.items(), key=lambda camp: len(camp[1]), reverse=True)
        if len(camps) > 1:
            # Without a majority, none is the odd one.
            has_majority = len(camps[0][1]) > len(camps[1][1])
            odd = [name for _, names in camps[1:] for name in names] if has_majority else []
            values = [
                f"{clip(value, 80)} on {some(names, 3)}" for value, names in camps[:_VALUES_SHOWN]
            ]
            by_outliers[tuple(odd)][trait] = f"{trait}: {'; '.join(values)}"
    return [
        finding(
            "node-drift",
            f"{_subject(odd)} in {some(lines)}",
            "warn",
            evidence=tuple(lines.values()),
            nodes=odd,
            checks=(catalog.NODES_ALIKE,),
        )
        for odd, lines in by_outliers.items()
    ]


def slow_nodes(reports: Mapping[str, Report]) -> list[Finding]:
    """Those whose measurements are under half of what the same ones show on the other nodes."""
    speeds: dict[object, dict[str, float]] = defaultdict(dict)
    for name, report in reports.items():
        models = tuple(device.model for device in report.devices)
        for each in report.measurements if report.machine.platform.has_cards else ():
            speeds[models, each.operation, each.path, each.devices, each.size][name] = each.best
    shares: dict[str, list[float]] = defaultdict(list)
    for seconds in (each for each in speeds.values() if len(each) >= _LEAST_NODES_TO_TELL_SLOW):
        usual = median(seconds.values())
        for name, own in seconds.items():
            shares[name].append(usual / own if own > 0 else 1.0)
    return [
        finding(
            "slow",
            f"{name} moves data at {median(own):.0%} of the usual speed",
            "warn",
            nodes=(name,),
        )
        for name, own in shares.items()
        if median(own) < _SLOW_SHARE
    ]


def slow_under_load(reports: Mapping[str, Report]) -> list[Finding]:
    """The nodes of a burn whose cards are slow alike, in the number type that shows it most."""
    speeds: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, report in reports.items():
        for result in report.results if report.machine.platform.has_cards else ():
            for work, device, speed in _speeds(result, len(report.devices)):
                speeds[report.devices[device].model, work][name].append(speed)
    worst: dict[str, tuple[float, str]] = {}
    for (_, work), by_node in speeds.items():
        for name, share in shares_of_usual({n: max(own) for n, own in by_node.items()}).items():
            worst[name] = min((share, work), worst.get(name, (share, work)))
    return [
        finding(
            "slow",
            f"{name} computes {work} at {share:.0%} of the usual speed",
            "warn",
            nodes=(name,),
        )
        for name, (share, work) in worst.items()
        if share < platforms.CUDA.straggler_share
    ]


def speeds_by_device(results: Sequence[tuple[NodeSummary, Result]]) -> dict[str, object]:
    """The fact of burn.speed, with the devices' numbers in the cluster."""
    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    for node, result in results:
        for work, device, speed in _speeds(result, len(node.devices)):
            speeds[work][str(node.devices[device])] = speed
    return {"FLOP/s": dict(speeds)} if speeds else {}


def _speeds(result: Result, devices: int) -> Iterator[tuple[str, int, float]]:
    by_work = result.facts.get("FLOP/s")
    for work, own in by_work.items() if isinstance(by_work, dict) else ():
        for device in range(devices) if isinstance(own, dict) else ():
            if isinstance(speed := own.get(str(device)), (int, float)) and speed > 0:
                yield work, device, speed


def _subject(odd: Sequence[str]) -> str:
    if len(odd) > 1:
        return f"{count(len(odd), 'node')} ({some(odd, 3)}) differ from the others"
    return f"{odd[0]} differs from the other nodes" if odd else "the nodes differ"
