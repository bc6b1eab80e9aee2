"""mixed.models: which cards can share a mesh. XLA compares their names and capabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from jaxcomm.core import causes
from jaxcomm.core.causes import finding
from jaxcomm.core.naming import mask_of
from jaxcomm.core.node import CUT, Gpu, Node
from jaxcomm.core.report import Finding, Severity
from jaxcomm.core.task import Groups
from jaxcomm.core.text import count, printable

ONE_CAPABILITY_PER_PROCESS = (
    "One process cannot drive GPUs of different compute capabilities: JAX 0.11.2 and later compile "
    "every program for a process's first GPU. Give each model a process of its own."
)
_SAME_MEMORY = 1.2  # ECC and the driver take up to an eighth of a card's memory


def like_groups(gpus: Sequence[Gpu]) -> Groups:
    """Groups the cards' positions by model, the largest group first."""
    known = [(n, gpu) for n, gpu in enumerate(gpus) if gpu.name != Gpu.name and not gpu.lost]
    known = [(n, gpu) for n, gpu in known if not _may_be_another(gpu, gpus)]
    # Cards of one name have one capability, so an unknown one is taken from another such card.
    capabilities = {gpu.name: gpu.capability for _, gpu in known if gpu.capability}
    groups: dict[object, list[int]] = {}
    for position, gpu in known:
        model = (gpu.name, gpu.capability or capabilities.get(gpu.name), _size(gpu, gpus))
        groups.setdefault(model, []).append(position)
    return tuple(sorted(map(tuple, groups.values()), key=len, reverse=True))


def _may_be_another(gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Tells whether its name is truncated and is a prefix of another card's name."""
    start = gpu.name.removesuffix(CUT)
    return start != gpu.name and any(o.name != gpu.name and o.name.startswith(start) for o in gpus)


def _size(gpu: Gpu, gpus: Sequence[Gpu]) -> int:
    """Returns a memory size class, which separates models whose truncated names are equal."""
    if not gpu.name.endswith(CUT):
        return 0
    sizes = sorted(filter(None, (o.memory_total_mib for o in gpus if o.name == gpu.name)))
    steps = (large for small, large in pairwise(sizes) if large > _SAME_MEMORY * small)
    return sum(step <= (gpu.memory_total_mib or 0) for step in steps)


def capability_groups(gpus: Sequence[Gpu]) -> Groups:
    """Groups the cards' positions by compute capability. A model with none known stays apart."""
    groups: dict[object, list[int]] = {}
    for group in like_groups(gpus):
        known = next(filter(None, (gpus[position].capability for position in group)), group)
        groups.setdefault(known, []).extend(group)
    return tuple(tuple(sorted(group)) for group in groups.values())


def separately(gpus: Sequence[Gpu]) -> str:
    """Returns a clause with the condition for using the models side by side, or an empty string."""
    return ", with a process for each compute capability" if _capabilities_differ(gpus) else ""


def _capabilities_differ(gpus: Sequence[Gpu]) -> bool:
    return len({gpu.capability for gpu in gpus if gpu.capability and not gpu.lost}) > 1


def advice_for(gpus: Sequence[Gpu], user_mask: str | None) -> str:
    """Returns the advice for mixed models, ending in a ready-made device mask for each model."""
    lines = [causes.of("mixed-gpu-models").advice]
    if _capabilities_differ(gpus):
        lines.append(ONE_CAPABILITY_PER_PROCESS)
    for group in ([gpus[position] for position in group] for group in like_groups(gpus)):
        lines += [f"# {len(group)} x {printable(group[0].name)}", mask_of(group, user_mask)]
    return "\n".join(lines)


def about_models(
    gpus: Sequence[Gpu], user_mask: str | None, outcome: str, severity: Severity, **rest: Any
) -> Finding:
    models = " and ".join(f"{len(group)} x {gpus[group[0]].name}" for group in like_groups(gpus))
    found = finding("mixed-gpu-models", f"{models} {outcome}", severity, **rest)
    return replace(found, advice=advice_for(gpus, user_mask))


def predict(node: Node) -> Iterator[Finding]:
    groups = like_groups(node.gpus)
    if len(groups) < 2:
        return
    differing = "names and compute capabilities" if _capabilities_differ(node.gpus) else "names"
    how = separately(node.gpus)
    evidence: tuple[str, ...] = (
        f"programs on single devices{how}: should work",
        f"one sharded program over all devices: should fail, as XLA refuses differing {differing}",
        f"a pipeline between the {count(len(groups), 'group')} of like devices{how}: should work",
        "this is a prediction; jaxcomm check tries all three",
    )
    outcome = "cannot share one mesh"
    if len({node.gpus[group[0]].name for group in groups}) == 1 and names_are_cut(node.gpus):
        outcome = f"differ in memory, so probably {outcome}"
    if names_are_cut(node.gpus):
        evidence += ("names are cut short, so a group may hold several models: see nvidia-smi -L",)
    mask = node.host.device_mask if node.host else None
    yield about_models(node.gpus, mask, outcome, "warn", evidence=evidence)


def names_are_cut(gpus: Sequence[Gpu]) -> bool:
    return any(gpu.name.endswith(CUT) and not gpu.lost for gpu in gpus)
