"""Which processes a task needs."""

from dataclasses import dataclass

from jaxcomm.core import catalog
from jaxcomm.core.task import Devices, EnvOverrides, Groups, Task
from jaxcomm.core.topology import Topology


@dataclass(frozen=True)
class WorkerSpec:
    """What workers are started with. A task may reuse any idle workers in the seat it needs."""

    # The GPUs of each process; none on virtual devices. Several processes join by jax.distributed.
    ranks: Groups = ((),)
    changes: EnvOverrides = ()

    @property
    def gpus(self) -> Devices:
        return tuple(gpu for rank in self.ranks for gpu in rank)

    def excludes(self, other: "WorkerSpec") -> bool:
        """A GPU has one live worker at a time, as exclusive-process mode demands."""
        return not set(self.gpus).isdisjoint(other.gpus)


def seats_for(task: Task, topology: Topology) -> list[WorkerSpec]:
    between, gpus = catalog.between(task), topology.devices if topology.platform == "gpu" else ()
    if between is None:
        return [WorkerSpec((_held(task, topology) if gpus else (),), task.changes)]
    # Each process has all the virtual devices, so the same processes serve any groups of them.
    ranks = tuple(tuple(sorted(group)) if gpus else () for group in task.groups)
    # NCCL connects workers as they are, so they serve one pair after another.
    if gpus and between == "transport":
        return [WorkerSpec((rank,), task.changes) for rank in ranks]
    return [WorkerSpec(ranks, task.changes)]


def _held(task: Task, topology: Topology) -> Devices:
    """Checks hold every GPU that a job could. Experiments hold their own, to run side by side."""
    if task.purpose != "check":
        return tuple(sorted(task.devices))
    check = catalog.BY_ID[task.check]
    if check.moves_only and check.crosses_models:  # it compiles nothing
        return topology.devices
    # From 0.11.2, JAX compiles every program for the capability of the process's first GPU.
    fitting = (alike for alike in topology.capabilities if set(task.devices) <= set(alike))
    return next(fitting, topology.devices)
