"""Which processes a task needs."""

from dataclasses import dataclass

from jaxcomm.core import catalog
from jaxcomm.core.task import Changes, Devices, Groups, Task
from jaxcomm.core.topology import Site


@dataclass(frozen=True)
class Seat:
    """What workers are started with. A task may reuse any idle workers in the seat it needs."""

    # The GPUs of each process; none on virtual devices. Several processes join by jax.distributed.
    ranks: Groups = ((),)
    changes: Changes = ()

    @property
    def gpus(self) -> Devices:
        return tuple(gpu for rank in self.ranks for gpu in rank)

    def excludes(self, other: "Seat") -> bool:
        """A GPU has one live worker at a time, as exclusive-process mode demands."""
        return not set(self.gpus).isdisjoint(other.gpus)


def seats_for(task: Task, site: Site) -> list[Seat]:
    between, gpus = catalog.between(task), site.devices if site.platform == "gpu" else ()
    if between is None:
        return [Seat((_held(task, site) if gpus else (),), task.changes)]
    # Each process has all the virtual devices, so the same processes serve any groups of them.
    ranks = tuple(tuple(sorted(group)) if gpus else () for group in task.groups)
    # NCCL connects workers as they are, so they serve one pair after another.
    if gpus and between == "transport":
        return [Seat((rank,), task.changes) for rank in ranks]
    return [Seat(ranks, task.changes)]


def _held(task: Task, site: Site) -> Devices:
    """Checks hold every GPU that a job could. Experiments hold their own, to run side by side."""
    if task.purpose != "check":
        return tuple(sorted(task.devices))
    check = catalog.BY_ID[task.check]
    if check.moves_only and check.crosses_models:  # it compiles nothing
        return site.devices
    # From 0.11.2, JAX compiles every program for the capability of the process's first GPU.
    fitting = (alike for alike in site.capabilities if set(task.devices) <= set(alike))
    return next(fitting, site.devices)
