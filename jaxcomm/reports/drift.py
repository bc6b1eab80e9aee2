"""Finds differences between nodes that ought to be alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from jaxcomm.core import catalog, orders, platforms
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Facts
from jaxcomm.core.redaction import redacted
from jaxcomm.core.report import Finding, NodeSummary, Report, Result
from jaxcomm.core.speed import shares_of_usual
from jaxcomm.core.text import clip, count, some

DEVICES = "devices"  # a trait
_ABSENT = "(none)"
_VALUES_SHOWN = 5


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
        DEVICES: models,
        # A log file is often named after its node.
        **{
            k: v
            for k, v in settings.items()
            if k.startswith(("NCCL_", "XLA_FLAGS")) and "_FILE" not in k
        },
    }
    return redacted({name: value for name, value in traits.items() if value})


def order_met_by(report: Report) -> str | None:
    names = orders.names_in(report.machine)
    return next((order for order in report.ordered if orders.is_met(order, names)), None)


def findings(nodes: Sequence[NodeSummary], reports: Mapping[str, Report]) -> list[Finding]:
    """Returns a finding for each set of outlier nodes, with all the traits that differ."""
    known = [node for node in nodes if node.traits]
    compared = [(trait, known) for trait in dict.fromkeys(t for n in known for t in n.traits)]
    if any(report.ordered for report in reports.values()):  # each order is a kind of node
        kinds: dict[str, list[NodeSummary]] = defaultdict(list)
        for node in known:
            kinds[order_met_by(reports[node.name]) or node.name].append(node)
        compared = [each for each in compared if each[0] != DEVICES]
        compared += [(DEVICES, alike) for alike in kinds.values()]
    by_outliers: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for trait, among in compared:
        holders: dict[str, list[str]] = defaultdict(list)
        for node in among:
            holders[node.traits.get(trait, _ABSENT)].append(node.name)
        camps = sorted(holders.items(), key=lambda camp: len(camp[1]), reverse=True)
        if len(camps) > 1:
            # Without a majority, no node is the outlier.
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


def slow_nodes(reports: Mapping[str, Report]) -> Iterator[Finding]:
    """Finds the nodes that move data slowly, and those whose cards all compute slowly."""
    links: dict[object, dict[str, float]] = defaultdict(dict)
    cards: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for name, report in ((n, r) for n, r in reports.items() if r.machine.platform.has_cards):
        models = tuple(device.model for device in report.devices)
        for each in (each for each in report.measurements if each.best > 0):
            links[models, each.operation, each.path, each.devices, each.size][name] = 1 / each.best
        for work, device, speed in (s for r in report.results for s in _speeds(r, len(models))):
            own = cards[models[device], work]
            own[name] = max(speed, own.get(name, 0.0))
    of_links = [shares_of_usual(alike) for alike in links.values()]
    of_cards = {kind: shares_of_usual(alike) for kind, alike in cards.items()}
    for name in reports:
        moves = median([shares[name] for shares in of_links if name in shares] or [1.0])
        if moves < platforms.CUDA.slow_share:
            yield _slow(name, "moves data", moves)
        computes = [
            (shares[name], work) for (_, work), shares in of_cards.items() if name in shares
        ]
        if computes and (worst := min(computes))[0] < platforms.CUDA.straggler_share:
            yield _slow(name, f"computes {worst[1]}", worst[0])


def _slow(name: str, work: str, share: float) -> Finding:
    return finding(
        "slow", f"{name} {work} at {share:.0%} of the usual speed", "warn", nodes=(name,)
    )


def speeds_by_device(results: Sequence[tuple[NodeSummary, Result]]) -> dict[str, object]:
    """Returns the speeds of burn.speed as facts, keyed by cluster-wide device number."""
    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    for node, result in results:
        for work, device, speed in _speeds(result, len(node.devices)):
            speeds[work][str(node.devices[device])] = speed
    return Facts(speeds=dict(speeds)).saved()


def _speeds(result: Result, devices: int) -> Iterator[tuple[str, int, float]]:
    for work, own in result.known.speeds.items():
        yield from ((work, n, own[str(n)]) for n in range(devices) if own.get(str(n), 0) > 0)


def _subject(odd: Sequence[str]) -> str:
    if len(odd) > 1:
        return f"{count(len(odd), 'node')} ({some(odd, 3)}) differ from the others"
    return f"{odd[0]} differs from the other nodes" if odd else "the nodes differ"
