"""Runs the whole train step in a layout, and judges what train steps return."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcomm.checks.programs.layouts import LAYOUTS, Layout, on_mesh
from jaxcomm.core.task import Devices
from jaxcomm.device import compat, oracles
from jaxcomm.device.context import CheckContext
from jaxcomm.device.shards import named_leaves
from jaxcomm.models import mlp, reference
from jaxcomm.models.data import solved
from jaxcomm.models.problem import Problem, Tree

REFERENCE_CANDIDATES = 3


def describe(problem: Problem) -> str:
    return f"{'exact' if problem.exact else problem.dtype} train step"


def train(
    context: CheckContext,
    problem: Problem,
    layout: Layout,
    devices: Devices,
    steps: int = 1,
    tuned: bool = True,
) -> Iterator[tuple[Tree, Tree]]:
    """Yields the devices' results and the float64 reference's after each step."""
    context.phase("compute the float64 reference", "host")
    data, answer = solved(problem, context.task.seed)
    mesh = context.mesh(devices, layout.mesh_shape(len(devices)))
    batch = P(None, layout.batch)
    in_specs = (layout.state_specs(data.params), layout.state_specs(data.moments), batch, batch)
    inputs = (data.params, data.moments, data.x, data.y)
    params, moments, x, y = context.place("the training data", inputs, on_mesh(mesh, in_specs))

    out_specs = layout.state_specs(answer)
    step: Callable[..., Tree] = functools.partial(mlp.train_step, problem)
    if layout.manual:
        step = compat.shard_map(functools.partial(step, sum_over="data"), mesh, in_specs, out_specs)
    program = context.compile(
        describe(problem),
        step,
        (params, moments, x, y),
        on_mesh(mesh, out_specs),
        layout.needs,
        optimised=not problem.exact,
        tuned=tuned,
    )

    for remaining in reversed(range(steps)):
        results = context.run(program, params, moments, x, y)
        yield results, answer
        if remaining:
            params, moments = results["params"], results["moments"]
            data = replace(data, params=answer["params"], moments=answer["moments"])
            answer = reference.train_step(problem, data)


def judge(
    context: CheckContext,
    what: str,
    devices: Devices,
    results: Tree,
    answer: Tree,
    bound: float | None,
) -> float:
    """Compares exactly or within `bound`. Returns the error, or infinity if the check fails."""
    got, want = context.read(what, results), named_leaves(answer)
    if bound is None:
        right, error = context.record(what, "exact", devices, oracles.exact(got, want)), 0.0
    else:
        error = context.record_calibrated(what, devices, got, want, bound)
        right = error <= bound
    if right and len(devices) > 1:
        arrays = named_leaves(results)
        alike = {n: got[n] for n in got if bound is None or _summed_once(arrays[n].sharding)}
        if alike:
            right = context.record(what, "replicas", devices, oracles.replicas(alike))
    return error if right else math.inf


def _summed_once(sharding: NamedSharding) -> bool:
    """Tells whether all replicas of a shard received it from the same communicator.

    Communicators may sum in different orders. A value that is replicated over the model axis too,
    such as the loss, is summed once in each column of the mesh, so its last bits may differ.
    """
    axes = {axis for axis, size in sharding.mesh.shape.items() if size > 1}
    replicated = axes.difference(jax.tree.leaves(tuple(sharding.spec)))
    return len(axes) == 1 or (len(axes) == 2 and replicated == {"data"})


def single_device_error(
    context: CheckContext, problem: Problem, device: int, steps: int = 1, tuned: bool = True
) -> float:
    bound = None if problem.exact else oracles.single_device_bound(problem.dtype)
    what = f"{describe(problem)} on one device"
    runs = train(context, problem, LAYOUTS["single"], (device,), steps, tuned)
    return max(judge(context, what, (device,), results, answer, bound) for results, answer in runs)


def calibrate(
    context: CheckContext, problem: Problem, candidates: Devices, steps: int = 1
) -> float | None:
    """Runs the single-device reference and returns the sharded runs' bound, or None if exact.

    Where the first device is wrong, the next is tried. That tells a bad device from a bad build.
    """
    for device in candidates[:REFERENCE_CANDIDATES]:
        error = single_device_error(context, problem, device, steps)
        if math.isfinite(error):
            break
    if problem.exact:
        return None
    return oracles.sharded_bound(problem.dtype, error, len(context.task.devices))


def on_one_device(context: CheckContext) -> None:
    (device,) = context.task.devices
    # This is the control for the sharded steps, and so runs the kernels of the untuned ones too.
    both_ways = context.task.level == "quick" and not context.platform.virtual
    for tuned in (True, False) if both_ways else (True,):
        for exact in (True, False) if context.thorough else (True,):
            single_device_error(context, Problem(exact), device, tuned=tuned)
