"""Applies the rules to a node, live or read from a file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from jaxcomm.core import mixed_gpus
from jaxcomm.core.node import Gpu, Node
from jaxcomm.core.report import Finding, Result, Status
from jaxcomm.core.text import count, name_devices, some
from jaxcomm.node.rules import cards, driver, links, saved, software


@dataclass
class HostResults:
    """The results and findings of the host.* checks."""

    results: list[Result] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def add(self, check: str, findings: Iterable[Finding] = ()) -> None:
        """Adds a check's findings, and a result that is as bad as the worst of them."""
        own = [replace(finding, checks=(check,)) for finding in findings]
        self.findings += own
        statuses: tuple[Status, ...] = ("fail", "warn")
        for status in statuses:
            if worst := [finding.summary for finding in own if finding.severity == status]:
                self.results.append(Result(check, status, worst[0]))
                return
        self.results.append(Result(check, "pass"))


@dataclass(frozen=True)
class NodeRule:
    check: str
    vet: Callable[[Node], Iterator[Finding]]
    applies: Callable[[Node], object]  # a rule that cannot matter here leaves no result


def _vet_cards(node: Node) -> Iterator[Finding]:
    yield from (saved.excused(found, node) for found in cards.vet(node))
    yield from saved.vet_cards(node)


RULES = (
    NodeRule("host.driver", driver.vet, driver.gpus_present),
    NodeRule(
        "host.gpus", _vet_cards, lambda node: node.gpus or (node.saved and node.saved.warnings)
    ),
    NodeRule("host.links", links.vet, lambda node: node.gpus),
    NodeRule("host.packages", software.vet_packages, lambda node: node.host),
    NodeRule("host.settings", software.vet_settings, lambda node: node.host),
    NodeRule("host.resources", software.vet_resources, lambda node: node.host),
)
MODELS_RULE = NodeRule("mixed.models", mixed_gpus.predict, lambda node: node.gpus)


def vet(
    node: Node, rules: Iterable[NodeRule], adjust: Callable[[Finding], Finding] = lambda same: same
) -> HostResults:
    vetting = HostResults()
    for rule in rules:
        if not rule.applies(node):
            continue
        findings = [adjust(finding) for finding in rule.vet(node)]
        is_silent = all(node.saved and found.severity == "info" for found in findings)
        if is_silent and (reason := _cannot_tell(rule.check, node)):
            vetting.findings += [replace(found, checks=(rule.check,)) for found in findings]
            vetting.results.append(Result(rule.check, "skip", reason))
        else:
            vetting.add(rule.check, findings)
    return vetting


def _cannot_tell(check: str, node: Node) -> str | None:
    """Returns why a rule had no facts to go on, if so. Unknown must never count as healthy."""
    if check == "host.gpus" and any(map(cards.says_nothing_of_health, node.gpus)):
        return "the health of a GPU is unknown"
    if check == "host.links" and not any(gpu.pcie_width_max or gpu.nvlinks_up for gpu in node.gpus):
        return "the state of the links is unknown"
    if check == "host.driver" and not node.driver.version:
        return "the driver's version is unknown"
    if check == "mixed.models" and any(gpu.name == Gpu.name and not gpu.lost for gpu in node.gpus):
        return "the model of a GPU is unknown"
    if check == "mixed.models" and node.saved and _mixing_is_open(node):
        return "whether the models are mixed is unknown"
    return None


def _mixing_is_open(node: Node) -> bool:
    is_partial = (node.driver.cards or 0) > len(node.gpus) or (node.saved and node.saved.open_ended)
    return is_partial or (len(node.gpus) > 1 and mixed_gpus.names_are_cut(node.gpus))


def unknowns(node: Node) -> Iterator[str]:
    """Yields what the facts leave unknown, for the report's list of what was not tested."""
    by_gap: dict[str, list[int]] = {}
    for position, gpu in enumerate(node.gpus):
        if not gpu.lost and (unknown := cards.unknown_health(gpu)):
            why = f" ({gpu.unknown['everything']})" if "everything" in gpu.unknown else ""
            by_gap.setdefault(", ".join(unknown) + why, []).append(position)
    for gap, positions in by_gap.items():
        yield f"Unknown on {name_devices(positions)}: {gap}."
    idle = [
        position
        for position, gpu in enumerate(node.gpus)
        if links.is_narrow(gpu) and not links.is_working(gpu)
        if not links.is_degraded(gpu, cards.twins_of(gpu, node))
    ]
    if idle:
        yield f"The narrowed PCIe link of {name_devices(idle)}: it is idle, and may widen."
    if bridges := sorted({b for card in links.with_pcie_peers(node) for b in card.acs_unknown}):
        yield f"ACS is unknown on bridges {some(bridges, 3)}: only root can read it."
    if (others := (node.driver.cards or 0) - len(node.gpus)) > 0:
        where = "hidden from this process" if node.host else "missing from the file"
        yield f"{count(others, 'more GPU')}, {where}."
    if len(node.gpus) > 1 and mixed_gpus.names_are_cut(node.gpus):
        yield "Names are cut short, so whether their models are mixed is unknown."
    if node.saved:
        yield from saved.unknowns(node.saved)
    if node.driver.ordinals_assumed:
        yield "CUDA's order of these GPUs is unknown; ordinals assume CUDA_DEVICE_ORDER=PCI_BUS_ID."
