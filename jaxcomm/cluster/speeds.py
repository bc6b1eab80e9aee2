"""How fast the network is between nodes, and which transport NCCL uses."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from jaxcomm.cluster.history import NodeHistory
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Measurement, Trial
from jaxcomm.core.report import Finding, NodeSummary, Report
from jaxcomm.core.speed import shares_of_usual
from jaxcomm.core.task import Link, Task, link
from jaxcomm.core.text import some
from jaxcomm.diagnosis import speed
from jaxcomm.diagnosis.blame import blame
from jaxcomm.diagnosis.observations import Observation
from jaxcomm.diagnosis.speed import LinkSpeed
from jaxcomm.engine import worker_logs
from jaxcomm.reports.drift import DEVICES

_LINES_SHOWN = 6
_ADVICE = (
    "Compare its adapters' rates and error counters with the other nodes' (ibstat, ethtool), and "
    "look at its cable and switch port. Make sure that no other job was using it."
)
_FOR_MANY = "Pairs that run together may share a switch, or another job may. Try fewer nodes."


def between_nodes(
    trials: Iterable[Trial], nodes: Sequence[NodeSummary], slow_share: float
) -> list[LinkSpeed]:
    """Returns the speed of each pair of nodes: that of its slowest rail and direction."""
    node_of = {device: n for n, node in enumerate(nodes) for device in node.devices}
    slowest: dict[Link, LinkSpeed] = {}
    for task, each in speed.fastest(trials):
        if each.operation == "send":
            ends = link(*(node_of[device] for device in each.devices))
            own = LinkSpeed(task, each.path, ends, each.size / each.best)
            slowest[ends] = min(own, slowest.get(ends, own), key=lambda known: known.speed)
    kinds: dict[object, dict[Link, float]] = defaultdict(dict)  # each has its own adapters
    for ends, own in slowest.items():
        kinds[frozenset(nodes[end].traits.get(DEVICES) for end in ends)][ends] = own.speed
    shares = {n: x for alike in kinds.values() for n, x in shares_of_usual(alike, tuple).items()}
    # A pair that is alone of its kind should reach what each of its ends does with other nodes.
    for pair in [pair for pair in slowest if pair not in shares]:
        others = {ends: own.speed for ends, own in slowest.items() if ends != pair}
        if usual := min(max((others[e] for e in others if n in e), default=0) for n in pair):
            shares[pair] = slowest[pair].speed / usual
    return [
        replace(slowest[n], share=share, is_slow=share < slow_share) for n, share in shares.items()
    ]


def not_compared(nodes: Sequence[NodeSummary]) -> list[str]:
    """Says which nodes could be slow unnoticed, as all links of their kind would be slow alike."""
    if len(nodes) == 2:
        return ["Whether the link is slow: there is no other to compare it with."]
    kinds = Counter(node.traits.get(DEVICES) for node in nodes)
    lone = [node.name for node in nodes if kinds[node.traits.get(DEVICES)] == 1]
    gap = f"Whether all links of {some(lone)} are slow alike: no other node has those devices."
    return [gap] if lone and nodes[1:] else []


def of_slow_links(
    speeds: Sequence[LinkSpeed], nodes: Sequence[NodeSummary], unsure: Collection[Link] = ()
) -> list[Finding]:
    """Names the slow nodes and links. Those that are `unsure` are only counted."""

    def seen(each: LinkSpeed) -> Observation:
        task = Task(each.task.check, tuple((end,) for end in each.link))
        return Observation(task, each.link, "slow" if each.is_slow else None)

    def names(part: Sequence[int]) -> str:
        ends = " and ".join(nodes[end].name for end in part)
        return f"the link between {ends}" if part[1:] else f"node {ends}"

    by_observation, found = {seen(each): each for each in speeds if each.link not in unsure}, []
    for attribution in blame(list(by_observation), len(nodes), rotated=False):
        culprits = attribution.culprits
        slow = [by_observation[each] for each in attribution.failures]
        lines = tuple(f"{names(each.link)}: {each}" for each in slow[:_LINES_SHOWN])
        parts = culprits or tuple(each.link for each in slow)
        slowness = finding(
            "slow",
            f"{some(map(names, parts), 3)} {'are' if parts[1:] else 'is'} slow",
            "warn",
            devices=tuple(d for part in parts if not part[1:] for d in nodes[part[0]].devices),
            links=tuple(link(*(nodes[n].devices[0] for n in part)) for part in parts if part[1:]),
            nodes=tuple(dict.fromkeys(nodes[end].name for part in parts for end in part)),
            evidence=lines,
        )
        found.append(replace(slowness, advice=_ADVICE))
    if unsure:
        summary = f"too many links seemed slow to measure all again; {len(unsure):,} were not"
        found.append(replace(finding("slow", summary, "warn"), advice=_FOR_MANY))
    return found


def of_untimed(
    measured: Sequence[tuple[Task, Measurement]], history: NodeHistory, floor: float | None
) -> list[Finding]:
    """A node whose model no other has takes part in no all-reduce, so the floor is not shown."""
    timed = {d for _, each in measured if each.operation == "all-reduce" for d in each.devices}
    nodes = (history.nodes[node] for node in history.connected())
    names = tuple(node.name for node in nodes if timed.isdisjoint(node.devices))
    if not (floor and timed and names):
        return []
    return [finding("not-measured", f"no all-reduce was timed on {some(names)} for --min-busbw")]


def on_sockets(trial: Trial, reports: Mapping[str, Report]) -> list[str]:
    """Returns the nodes with InfiniBand on which NCCL used TCP. `reports` is in rank order."""
    return [
        name
        for (name, report), outcome in zip(reports.items(), trial.outcomes, strict=False)
        if report.host and report.host.has_infiniband and worker_logs.takes_sockets(outcome.log)
    ]


def of_sockets(names: Sequence[str]) -> list[Finding]:
    summary = f"NCCL uses TCP sockets on {some(names)}, although there is InfiniBand"
    return [finding("socket-fallback", summary, "warn", nodes=tuple(names))] if names else []
