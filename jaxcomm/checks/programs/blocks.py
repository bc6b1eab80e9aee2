"""shard.attention and shard.moe: the output, loss and gradients of larger models' blocks."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxcomm.checks.programs import training
from jaxcomm.checks.programs.layouts import LAYOUTS, on_mesh
from jaxcomm.device import compat, oracles
from jaxcomm.device.context import CheckContext
from jaxcomm.device.proof import REDUCTIONS
from jaxcomm.models import attention, moe
from jaxcomm.models.problem import Tree

Block = Callable[..., jax.Array]


def attention_block(context: CheckContext) -> None:
    """Checks attention with examples sharded over one mesh axis, and heads over the other."""
    axes = LAYOUTS["2d"].mesh_shape(len(context.task.devices))
    data = attention.make_data(context.task.seed, *(n * -(-8 // n) for n in axes.values()))
    check = _Check(context, "attention block", data, attention.reference)
    mesh = context.mesh(context.task.devices, axes)
    check.run(attention.attend, attention.attend, mesh, P("model"), P("data"), REDUCTIONS)


def experts_layer(context: CheckContext) -> None:
    """Each device holds one expert, and tokens travel there and back by all-to-all."""
    count, split = len(context.task.devices), P("experts")
    check = _Check(context, "experts layer", moe.make_data(context.task.seed, count), moe.reference)
    mesh = context.mesh(context.task.devices, {"experts": count})
    sharded = compat.shard_map(functools.partial(moe.layer, axis="experts"), mesh, split, split)
    check.run(moe.layer, sharded, mesh, split, split, ("all-to-all",))


class _Check:
    def __init__(
        self, context: CheckContext, what: str, data: Tree, reference: Callable[[Tree], Tree]
    ) -> None:
        context.phase("compute the float64 reference", "host")
        self._context, self._what, self._data, self._answer = context, what, data, reference(data)

    def run(
        self, single: Block, sharded: Block, mesh: Mesh, params: P, rows: P, need: Collection[str]
    ) -> None:
        context, devices = self._context, self._context.task.devices
        ceiling = oracles.single_device_bound("float32")
        for device in devices[: training.REFERENCE_CANDIDATES]:
            alone = context.alone(device).mesh
            error = self._judge(f"{self._what} on one device", single, alone, P(), P(), (), ceiling)
            if math.isfinite(error):
                break
        if len(devices) > 1:
            context.note("mesh", dict(mesh.shape))
            bound = oracles.sharded_bound("float32", error, len(devices))
            self._judge(self._what, sharded, mesh, params, rows, (need,), bound)

    def _judge(
        self, what: str, block: Block, mesh: Any, params: P, rows: P, needs: Any, bound: float
    ) -> float:
        context, of_params = self._context, dict.fromkeys(self._data["params"], params)
        in_specs = {**dict.fromkeys(self._data, rows), "params": of_params}
        out = on_mesh(mesh, {"output": rows, "loss": P(), "grads": of_params})
        data = context.place("the block's data", self._data, on_mesh(mesh, in_specs))
        step = functools.partial(_with_gradients, block)
        program = context.compile(what, step, (data,), out, needs)
        results = context.run(program, data)
        return training.judge(context, what, program.devices, results, self._answer, bound)


def _with_gradients(block: Block, data: Tree) -> Tree:
    def loss(params: Tree) -> tuple[jax.Array, jax.Array]:
        output = block(params, *(data[name] for name in ("x", "routes") if name in data))
        return jnp.mean((output - data["y"]) ** 2), output

    with jax.default_matmul_precision("highest"):
        (value, output), grads = jax.value_and_grad(loss, has_aux=True)(data["params"])
    return {"output": output, "loss": value, "grads": grads}
