"""Turns checks into tasks, and steers tasks around parts that are known to be bad."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from jaxcomm.core import catalog
from jaxcomm.core.catalog import Check
from jaxcomm.core.task import Devices, Purpose, Task
from jaxcomm.core.topology import Topology, avoiding


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by check


def make_plan(checks: Iterable[Check], topology: Topology, seed: int) -> Plan:
    plan = Plan()
    for check in checks:
        if tasks := tasks_for(check, topology, seed):
            plan.tasks += tasks
        else:
            is_mixed = topology.apart or len(topology.devices) >= check.min_devices
            has = max(map(len, topology.like_groups)) if is_mixed else len(topology.devices)
            kind = " of one model" if is_mixed else ""
            plan.skipped[check.id] = f"needs {check.min_devices} devices{kind}; this run has {has}"
    plan.tasks = in_running_order(plan.tasks)
    return plan


def in_running_order(tasks: Iterable[Task], telling_first: bool = False) -> list[Task]:
    """Sorts tasks so that those needing the same workers are adjacent, largest workers first.

    Each card and link gets its cheapest check first, so that a hang there needs no search.
    `telling_first` goes on with other informative checks, at the cost of one more worker start.
    """
    first = catalog.MOST_TELLING if telling_first else (catalog.DEVICE_PROBE, *catalog.LINK_PROBES)

    def order(task: Task) -> tuple[int, int, int]:
        urgency = first.index(task.check) if task.check in first else len(first)
        if not catalog.between(task):
            return (urgency, 0, 0)
        return (urgency, len(task.groups), -max(map(len, task.groups)))

    return sorted(tasks, key=order)


def tasks_for(
    check: Check, topology: Topology, seed: int, purpose: Purpose = "check"
) -> list[Task]:
    meshes = (
        topology.like_groups if topology.apart and not check.crosses_models else (topology.devices,)
    )
    return [
        Task(
            check.id,
            groups,
            seed,
            topology.level,
            purpose,
            topology.timing,
            split=check.splits and topology.spans_capabilities(groups),
        )
        for devices in meshes
        if len(devices) >= check.min_devices
        for groups in check.device_plan(replace(topology, devices=devices))
    ]


def narrowed(task: Task, bad_parts: Collection[Devices], topology: Topology) -> list[Task]:
    """Returns tasks that run the same check on the task's devices, avoiding the bad parts."""
    check = catalog.BY_ID[task.check]
    return [
        smaller
        for subset in avoiding(task.devices, bad_parts)
        for smaller in tasks_for(check, replace(topology, devices=subset), task.seed, "narrowed")
    ]


def rotated(task: Task) -> Task:
    """Returns the same task with its devices rotated by one place in the mesh."""
    if catalog.BY_ID[task.check].crosses_models:  # a group must keep to its model
        groups = tuple(group[1:] + group[:1] for group in task.groups)
        return replace(task, groups=groups, purpose="probe")
    order = iter(task.devices[1:] + task.devices[:1])
    groups = tuple(tuple(next(order) for _ in group) for group in task.groups)
    return replace(task, groups=groups, purpose="probe")
