"""The catalog of checks. A check is a row here and a function in jaxcomm.checks.programs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from jaxcomm.core import platforms, topology
from jaxcomm.core.errors import UsageError
from jaxcomm.core.platforms import Platform
from jaxcomm.core.task import Level, Task

Between = Literal["transport", "xla"]

COMMAND = "verify.(command)"  # what goes wrong outside any function of a user's command
AGAINST = "verify.(against)"  # its whole run, against another
OUTSIDE_JIT = "verify.(outside jit)"  # all its single operations on sharded arrays
SWEEP, CHAIN, REGRESSION = "sweep", "chain", "regression"  # the families of a sweep's programs


@dataclass(frozen=True)
class Check:
    """What a check proves, which devices it runs on, and how its failures are followed up."""

    id: str
    proves: str
    function: str | None = None  # "module.function" in checks/programs; None for a host rule
    arguments: dict[str, Any] = field(default_factory=dict)
    device_plan: topology.DevicePlan = topology.one_mesh
    min_devices: int = 2
    level: Literal["quick", "quick on GPUs", "full"] = "quick"
    moves_only: bool = False  # it moves data from one device to another and computes nothing
    compiles: bool = False  # although it only moves data
    # It computes what the plain train step does not, and on one device it runs just its reference.
    reference_alone: bool = False
    crosses_models: bool = False  # it runs as it is where XLA refuses a mesh of mixed models
    # Each group of devices gets a process, and they talk over the transport or over XLA.
    between: Between | None = None
    splits: bool = False  # likewise, but only for groups of different compute capabilities
    demands_cupy: bool = True  # if not, it is skipped without CuPy, whose absence p2p.* reports
    in_parts: bool = False  # an experiment can repeat only the comparisons that were wrong
    timed: bool = False  # it runs alone
    always_tuned: bool = False  # XLA tunes its products for the GPU at the quick level too
    nccl: Literal["all", "some", "none"] = "all"  # its use on GPUs; other transfers use device_put
    by_pairs: bool = False  # its result has a status for each pair
    essential: bool = False  # no other result holds without it, so --only and --skip cannot hide it
    of_gpus: bool = False  # a host rule that means nothing where the user wants no GPU
    question: str = ""  # what it answers about mixed GPU models
    nodes: Literal["pairs", "neighbours", "all"] | None = None  # which nodes run it together
    # Where this is false, the check has no result.
    only_where: Callable[[topology.Topology], bool] = lambda topology: True

    @property
    def family(self) -> str:
        return family_of(self.id)

    @property
    def computes(self) -> bool:
        """Tells whether it does more than move data or sum it in a bare collective."""
        return not self.moves_only and self.family != "collective"

    @property
    def like_work_alone(self) -> str:
        """Returns the id of the check that gives a single device the most similar work."""
        if self.reference_alone or self.family == "ordinal":
            return self.id
        return TRAINING_PROBE if self.computes else LARGE_PROBE

    @property
    def of_mixed_models(self) -> bool:
        return self.family == "mixed"

    @property
    def needs_mesh(self) -> bool:
        return self.function is not None and self.min_devices > 1 and not self.crosses_models

    def runs_at(self, level: Level, platform: Platform) -> bool:
        on_gpus = self.level == "quick on GPUs" and not platform.virtual
        return level == "full" or self.level == "quick" or on_gpus


def family_of(check_id: str) -> str:
    return check_id.partition(".")[0]


def is_of_the_host(check_id: str) -> bool:
    return family_of(check_id) == "host"


def is_generated(check_id: str) -> bool:
    """Tells whether the id names a program of a sweep."""
    return family_of(check_id) in (SWEEP, CHAIN, REGRESSION)


def is_program(check_id: str) -> bool:
    """Tells whether the id names a program that runs on devices, rather than a host rule."""
    if check_id in BY_ID:
        return bool(BY_ID[check_id].function)
    return check_id != COMMAND and not is_of_the_host(check_id)


def _mixed(
    name: str,
    proves: str,
    question: str,
    function: str,
    device_plan: topology.DevicePlan = topology.across_models,
    min_devices: int = 2,
    nccl: str = "all",
) -> Check:
    where: dict[str, Any] = {"crosses_models": True, "only_where": lambda s: len(s.models) > 1}
    where.update(question=question, nccl=nccl, always_tuned=True)
    where["splits"] = device_plan in (topology.across_models, topology.by_capability)
    return Check(f"mixed.{name}", proves, function, {}, device_plan, min_devices, **where)


def _over_transport(
    id_: str, proves: str, function: str, device_plan: topology.DevicePlan, **rest: Any
) -> Check:
    """Builds a check whose processes each compile for their own GPUs, so models may differ."""
    return Check(
        id_,
        proves,
        function,
        device_plan=device_plan,
        between="transport",
        crosses_models=True,
        **rest,
    )


def _shard(name: str, proves: str, arguments: dict[str, Any], **rest: Any) -> Check:
    rest["reference_alone"] = arguments.keys() != {"layout"}
    return Check(f"shard.{name}", proves, "shard.train_step", arguments, **rest)


def _pipeline(name: str, stages: int, **rest: Any) -> Check:
    proves = f"training is right in {stages} stages on disjoint meshes, in one process"
    rest.update(device_plan=topology.stages(stages), min_devices=stages, nccl="some")
    return Check(f"pipeline.{name}", proves, "pipeline.checks.in_one_process", **rest)


def _in_processes(name: str, proves: str, function: str, **rest: Any) -> Check:
    rest = {"device_plan": topology.two_meshes, "level": "full", "demands_cupy": False, **rest}
    return _over_transport(f"pipeline.{name}", proves, f"pipeline.checks.{function}", **rest)


def _collective(name: str, proves: str, arguments: dict[str, Any], **rest: Any) -> Check:
    return Check(f"collective.{name}", proves, "collective.in_one_process", arguments, **rest)


_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute")
_BETWEEN_PROCESSES = (*_COLLECTIVES[:4], "broadcast")
_GRID = topology.grid(2)

CHECKS = (
    Check("host.jax", "JAX imports and starts a backend", essential=True),
    Check(
        "host.devices",
        "JAX has the platform and the number of GPUs that were asked for",
        essential=True,
    ),
    Check(
        "host.driver",
        "the NVIDIA driver works, and fits the cards and the CUDA packages",
        of_gpus=True,
    ),
    Check("host.gpus", "no card is lost, slowed, busy or showing memory errors", of_gpus=True),
    Check(
        "host.links",
        "NVLink, PCIe, the fabric, ACS and the IOMMU are fit for peer traffic",
        of_gpus=True,
    ),
    Check("host.packages", "jax, jaxlib, the CUDA plugin and CuPy fit together"),
    Check("host.settings", "no NCCL setting is ineffective or harmful"),
    Check("host.resources", "shared memory, locked memory and the temporary folder suffice"),
    Check("mixed.models", "all devices are of one model; if not, the next four checks run instead"),
    _mixed(
        "per-device",
        "each device runs its own program",
        "programs on single devices",
        "ordinal.executable",
        topology.each_device,
        1,
        nccl="none",
    ),
    _mixed(
        "mesh",
        "one sharded program runs over all models",
        "one sharded program over all devices",
        "mixed.mesh",
        topology.one_mesh,
    ),
    _mixed(
        "pipeline",
        "one pipeline runs over all groups of like devices, with a measured split of the layers",
        "a pipeline between the groups of like devices",
        "pipeline.mixed.over_all_groups",
        topology.by_capability,
        nccl="some",
    ),
    _mixed(
        "groups-agree",
        "the groups' train steps agree with each other",
        "the same train step in each group, compared",
        "mixed.groups_agree",
    ),
    Check(
        "ordinal.executable",
        "a program built for each device runs there, leaves its output there and is right",
        "ordinal.executable",
        device_plan=topology.each_device,
        min_devices=1,
        always_tuned=True,
        nccl="none",
    ),
    Check(
        "ordinal.eager",
        "a few operations are right on each device when they run outside jit",
        "ordinal.eager",
        device_plan=topology.each_device,
        min_devices=1,
        level="quick on GPUs",
        nccl="none",
    ),
    Check(
        "ordinal.large",
        "each device stores large arrays, and gets a product right that occupies all its cores",
        "ordinal.large",
        device_plan=topology.each_device,
        min_devices=1,
        level="quick on GPUs",
        nccl="none",
    ),
    Check(
        "ordinal.kernels",
        "every core of each device gets the known answers of the kernels that training runs",
        "kernels.run.known_answers",
        in_parts=True,
        device_plan=topology.each_model,
        min_devices=1,
        level="quick on GPUs",
        crosses_models=True,
        nccl="none",
    ),
    Check(
        "ordinal.types",
        "each device gets a large product right in each of its number types",
        "burn.short.each_type",
        device_plan=topology.each_model,
        min_devices=1,
        level="full",
        crosses_models=True,
        nccl="none",
    ),
    Check(
        "ordinal.memory",
        "a part of each device's memory holds a pattern and its inverse",
        "burn.short.memory",
        device_plan=topology.each_model,
        min_devices=1,
        level="full",
        crosses_models=True,
        nccl="none",
    ),
    Check(
        "ordinal.train-step",
        "the train step is right on a single device (at the full level, on each)",
        "training.on_one_device",
        device_plan=topology.first_or_each_device,
        min_devices=1,
        always_tuned=True,
        nccl="none",
    ),
    _shard("data", "the data-parallel train step is right", {"layout": "data"}, always_tuned=True),
    _shard("tensor", "the tensor-parallel train step is right", {"layout": "tensor"}),
    _shard("fsdp", "the fully sharded train step is right", {"layout": "fsdp"}),
    _shard(
        "2d",
        "the train step is right on a data x model mesh",
        {"layout": "2d", "always_calibrate": True},
        device_plan=_GRID,
    ),
    _shard("shard-map", "the train step is right under shard_map", {"layout": "shard-map"}),
    _shard(
        "2d-transposed",
        "the train step is right on a model x data mesh",
        {"layout": "2d-transposed"},
        device_plan=_GRID,
        min_devices=4,
        level="full",
    ),
    _shard(
        "3d",
        "the train step is right on a replica x data x model mesh",
        {"layout": "3d"},
        device_plan=topology.grid(3),
        min_devices=8,
        level="full",
    ),
    _shard("adam", "an Adam step is right", {"layout": "fsdp", "optimizer": "adam"}, level="full"),
    _shard("steps", "4 steps in a row are right", {"layout": "2d", "steps": 4}, level="full"),
    *(
        _shard(dtype, f"a {dtype} step is right", {"layout": "2d", "dtype": dtype}, level="full")
        for dtype in ("bfloat16", "float16")
    ),
    Check(
        "shard.attention",
        "an attention block and its gradients are right, split by examples and heads",
        "blocks.attention_block",
        device_plan=_GRID,
        level="full",
        reference_alone=True,
    ),
    Check(
        "shard.moe",
        "a mixture-of-experts layer and its gradients are right, with all-to-all",
        "blocks.experts_layer",
        level="full",
        reference_alone=True,
    ),
    _pipeline("two-stages", 2),
    _pipeline("three-stages", 3, level="full"),
    _pipeline("four-stages", 4, level="full"),
    _in_processes(
        "1f1b",
        "steps of 1F1B are right with a process for each stage, and no wait between hops",
        "one_f_one_b",
        level="quick",
    ),
    _in_processes(
        "processes",
        "GPipe, 1F1B and interleaved 1F1B are right in 2 to 4 processes",
        "every_schedule",
        device_plan=topology.process_stages,
        demands_cupy=True,
    ),
    _in_processes("bfloat16", "1F1B is right in bfloat16, with larger messages", "in_bfloat16"),
    _in_processes(
        "transformer",
        "Transformer stages are right, with tied embeddings, a global norm and rematerialised "
        "dropout",
        "transformer",
    ),
    _in_processes("late-rank", "a rank may compile while the others send to it", "late_rank"),
    _in_processes("memory", "device memory does not grow from step to step", "steady_memory"),
    *(_collective(name, f"{name} is right", {"operations": [name]}) for name in _COLLECTIVES),
    _collective(
        "subgroups",
        "all five collectives are right in groups that leave out device 0",
        {"operations": _COLLECTIVES},
        device_plan=topology.without_first_device,
        min_devices=3,
    ),
    *(
        _collective(
            f"large-{name}",
            f"{name} is right for large messages (64 MiB on GPUs)",
            {"operations": [name], "large": True},
            # A small all-reduce on GPUs may bypass NCCL.
            level="quick on GPUs" if name == "all-reduce" else "full",
        )
        for name in _COLLECTIVES
    ),
    Check(
        "collective.sizes",
        "collectives are right at every size, with uneven counts, in the types that jobs use",
        "sizes.through_xla",
        in_parts=True,
        level="quick on GPUs",
    ),
    _over_transport(
        "collective.sizes-transport",
        "the same holds for CuPy's NCCL, with a process for each GPU",
        "sizes.through_cupy",
        topology.many_processes,
        level="full",
        only_where=lambda topology: topology.platform.uses_nccl,
    ),
    Check(
        "collective.processes-xla",
        "XLA's collectives are right between processes, also in a subgroup without rank 0",
        "collective.between_processes",
        {"path": "xla", "operations": _BETWEEN_PROCESSES},
        topology.many_processes,
        level="full",
        between="xla",
    ),
    _over_transport(
        "collective.processes-transport",
        "the transport's collectives are right, also in a subgroup without rank 0",
        "collective.between_processes",
        topology.many_processes,
        arguments={"path": "transport", "operations": _BETWEEN_PROCESSES},
        level="full",
    ),
    Check(
        "copy.pairs",
        "device_put delivers every bit, over every ordered pair of devices (8 MiB on GPUs)",
        "copy.both_ways",
        device_plan=topology.every_pair,
        moves_only=True,
        crosses_models=True,
        nccl="none",
        by_pairs=True,
    ),
    Check(
        "copy.used-at-once",
        "a kernel that starts right after a copy between two devices sees all of it",
        "copy.used_at_once",
        device_plan=topology.like_pairs,
        level="quick on GPUs",
        moves_only=True,
        crosses_models=True,
        compiles=True,
        nccl="none",
        by_pairs=True,
    ),
    Check(
        "copy.large",
        "device_put delivers large arrays (64 MiB on GPUs)",
        "copy.both_ways",
        {"large": True},
        topology.costly_pairs,
        level="full",
        moves_only=True,
        crosses_models=True,
        nccl="none",
        by_pairs=True,
    ),
    _over_transport(
        "p2p.pairs",
        "messages between two processes arrive unchanged (at the full level, for every pair)",
        "p2p.both_ways",
        topology.process_pairs,
        moves_only=True,
        by_pairs=True,
    ),
    _over_transport(
        "p2p.two-way",
        "messages that cross in one group arrive unchanged, though their buffers are used again",
        "p2p.at_once",
        topology.process_pairs,
        moves_only=True,
        by_pairs=True,
        only_where=lambda topology: topology.platform.uses_nccl,
    ),
    Check(
        "p2p.one-gpu",
        "NCCL starts and moves data, where there is only one GPU",
        "p2p.on_one_gpu",
        min_devices=1,
        only_where=lambda topology: topology.platform.uses_nccl and len(topology.devices) == 1,
    ),
    *(
        _over_transport(
            f"reshard.{method}",
            f"an array moves between the meshes of two processes by {method}",
            "reshard.there_and_back",
            topology.unequal_meshes,
            arguments={"method": method},
            level="quick" if method == "send" else "full",
            moves_only=True,
        )
        for method in ("send", "broadcast", "scatter-gather")
    ),
    Check(
        "reshard.device-put",
        "an array moves between the meshes of two processes by JAX's own device_put",
        "reshard.by_device_put",
        device_plan=topology.equal_meshes,
        level="full",
        between="xla",
        moves_only=True,
    ),
)


def _timed(
    id_: str, function: str, path: str, device_plan: topology.DevicePlan, **rest: Any
) -> Check:
    arguments: dict[str, Any] = {"path": path}
    if function == "collectives":
        arguments["operations"] = _BETWEEN_PROCESSES
    rest.update(between="transport" if path == "transport" else None, crosses_models=path != "xla")
    rest.update(nccl="none" if path == "device_put" else "all", by_pairs=function == "pair")
    proves = f"the bandwidth over {path}"
    return Check(id_, proves, f"bandwidth.{function}", arguments, device_plan, timed=True, **rest)


# The checks of jaxcomm bandwidth.
TIMED = (
    _timed("collective.timed-xla", "collectives", "xla", topology.one_mesh),
    _timed("collective.timed-transport", "collectives", "transport", topology.many_processes),
    _timed("copy.timed", "pair", "device_put", topology.every_pair, moves_only=True),
    _timed("p2p.timed-xla", "pair", "xla", topology.every_pair, moves_only=True),
    _timed(
        "p2p.timed-transport", "pair", "transport", topology.every_process_pair, moves_only=True
    ),
)
# The checks that need a launcher. Each of their processes holds all devices of one node.
ACROSS_NODES = (
    Check("host.nodes", "every node answers"),
    Check("host.nodes-alike", "the nodes have the same software, GPUs and NCCL settings"),
    Check(
        "p2p.nodes",
        "messages between nodes arrive unchanged",
        "p2p.between_nodes",
        nodes="pairs",
        by_pairs=True,
        between="transport",
        moves_only=True,
    ),
    Check(
        "shard.nodes",
        "a train step that is sharded over all nodes is right",
        "shard.across_nodes",
        nodes="all",
        between="xla",
    ),
    Check(
        "pipeline.nodes",
        "the pipeline trains right with its stages on different nodes",
        "pipeline.checks.across_nodes",
        nodes="neighbours",
        between="transport",
    ),
)
# The checks of jaxcomm bandwidth with a launcher.
TIMED_ACROSS_NODES = (
    Check(
        "p2p.timed-nodes",
        "the bandwidth between pairs of nodes",
        "bandwidth.between_nodes",
        nodes="pairs",
        by_pairs=True,
        between="transport",
        moves_only=True,
    ),
    Check(
        "collective.timed-nodes",
        "the bandwidth of an all-reduce over all nodes",
        "bandwidth.collectives",
        {"path": "xla", "operations": ["all-reduce"]},
        nodes="all",
        between="xla",
    ),
)


def _burn(name: str, proves: str, **rest: Any) -> Check:
    return Check(f"burn.{name}", proves, "burn.run.burn", crosses_models=True, **rest)


# The checks of jaxcomm burn. One task for each GPU model runs them in turn.
BURN = (
    _burn("products", "large products are exact in each number type, on all devices at once"),
    _burn("kernels", "the kernels that training runs give their known answers under load"),
    _burn("steps", "an MLP's gradient matches float64, and has the same bits in every run"),
    _burn("memory", "nine tenths of each card's free memory hold a pattern, and then its inverse"),
    _burn("collectives", "collectives are right while the devices compute"),
    _burn("pipeline", "steps of 1F1B between the halves of the devices are right"),
    _burn("speed", "no device is much slower than the others of its model, or than --min-tflops"),
    _burn(
        "health",
        "NVML shows no new error, throttling or narrowed link under load",
        only_where=lambda topology: topology.platform.has_cards,
    ),
)
(
    BURN_PRODUCTS,
    BURN_KERNELS,
    BURN_STEPS,
    BURN_MEMORY,
    BURN_TRAFFIC,
    BURN_PIPELINE,
    BURN_SPEED,
    BURN_HEALTH,
) = (check.id for check in BURN)
AS_ORDERED = Check("host.order", "the cards are those that --expect names", essential=True)
BY_ID = {
    check.id: check
    for check in (AS_ORDERED, *CHECKS, *TIMED, *BURN, *ACROSS_NODES, *TIMED_ACROSS_NODES)
}
# The cheap checks with which a failure is followed up: on each device alone, then on pairs.
DEVICE_PROBE = "ordinal.executable"
TRAINING_PROBE, LARGE_PROBE = "ordinal.train-step", "ordinal.large"
MEMORY_PROBE = "ordinal.memory"
LINK_PROBES = ("copy.pairs", "collective.all-reduce")
NCCL_PROBE = "collective.large-all-reduce"  # on GPUs, the link probes may bypass NCCL
SIZES, SIZES_BY_CUPY = "collective.sizes", "collective.sizes-transport"
COST_PROBE = "p2p.timed-transport"  # measures what a cure costs
# Under a deadline these go first, in this order: they try every card and link at little cost.
MOST_TELLING = (DEVICE_PROBE, *LINK_PROBES, LARGE_PROBE, NCCL_PROBE, "shard.data", "p2p.pairs")
# Checks that the code of a run refers to by name.
JAX_STARTS, DEVICES_FOUND, DRIVER = "host.jax", "host.devices", "host.driver"
ONE_MODEL, MIXED_MESH = "mixed.models", "mixed.mesh"
P2P_PAIRS, TWO_WAY, USED_AT_ONCE = "p2p.pairs", "p2p.two-way", "copy.used-at-once"
PAIR_CHECKS = ("copy.pairs", P2P_PAIRS)  # they work across models, and between them try both paths
NODES_ANSWER, NODES_ALIKE = "host.nodes", "host.nodes-alike"


def between(task: Task) -> Between | None:
    """Returns how the task's processes communicate, or None if it has only one."""
    return "transport" if task.split else BY_ID[task.check].between


def offered_by(launcher: str) -> Sequence[Check]:
    return CHECKS if launcher == "local" else (*CHECKS, *ACROSS_NODES)


def offered_by_burn(launcher: str) -> Sequence[Check]:
    return (*(check for check in offered_by(launcher) if is_of_the_host(check.id)), *BURN)


def offered_by_accept(launcher: str) -> Sequence[Check]:
    timed = TIMED if launcher == "local" else (*TIMED, *TIMED_ACROSS_NODES)
    return (AS_ORDERED, *offered_by(launcher), *timed, *BURN)


def select(
    level: Level, only: Sequence[str], skip: Sequence[str], among: Sequence[Check] = CHECKS
) -> list[Check]:
    """Returns the checks that the options select. A glob that matches nothing is an error."""

    def matching(flag: str, glob: str) -> set[str]:
        ids = {check.id for check in among if fnmatchcase(check.id, glob)}
        if not ids:
            is_family = any(check.family == glob for check in among)
            known = (
                ", ".join(c.id for c in among)
                if among in (TIMED, TIMED_ACROSS_NODES)
                else "--list shows them"
            )
            raise UsageError(
                f"{flag} {glob!r} matches no check; {f'try {glob}.*' if is_family else known}"
            )
        return ids

    at_level = {check.id for check in among if check.runs_at(level, platforms.UNKNOWN)}
    chosen = set() if only else at_level
    for glob in only:
        # A glob that matches only full-level checks selects them at any level.
        matched = matching("--only", glob)
        chosen |= matched & at_level or matched
    for glob in skip:
        chosen -= matching("--skip", glob)
    if not chosen:
        raise UsageError("--skip leaves no check to run")
    return [check for check in among if check.id in chosen]
