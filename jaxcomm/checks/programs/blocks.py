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
from jaxcomm.device.context import Rig
from jaxcomm.device.proof import REDUCTIONS
from jaxcomm.models import attention, moe
from jaxcomm.models.problem import Tree

Block = Callable[..., jax.Array]


def attention_block(rig: Rig) -> None:
    """Examples are split over one mesh axis, and heads over the other."""
    axes = LAYOUTS["2d"].mesh_shape(len(rig.task.devices))
    data = attention.make_data(rig.task.seed, *(n * -(-8 // n) for n in axes.values()))
    check = _Check(rig, "attention block", data, attention.reference)
    mesh = rig.mesh(rig.task.devices, axes)
    check.run(attention.attend, attention.attend, mesh, P("model"), P("data"), REDUCTIONS)


def experts_layer(rig: Rig) -> None:
    """Each device holds one expert, and tokens travel there and back by all-to-all."""
    count, split = len(rig.task.devices), P("experts")
    check = _Check(rig, "experts layer", moe.make_data(rig.task.seed, count), moe.reference)
    mesh = rig.mesh(rig.task.devices, {"experts": count})
    sharded = compat.shard_map(functools.partial(moe.layer, axis="experts"), mesh, split, split)
    check.run(moe.layer, sharded, mesh, split, split, ("all-to-all",))


class _Check:
    def __init__(self, rig: Rig, what: str, data: Tree, reference: Callable[[Tree], Tree]) -> None:
        rig.phase("compute the float64 reference", "host")
        self._rig, self._what, self._data, self._answer = rig, what, data, reference(data)

    def run(
        self, single: Block, sharded: Block, mesh: Mesh, params: P, rows: P, need: Collection[str]
    ) -> None:
        rig, devices = self._rig, self._rig.task.devices
        rig.note("mesh", dict(mesh.shape))
        ceiling = oracles.single_device_bound("float32")
        for device in devices[: training.REFERENCE_CANDIDATES]:
            alone = rig.alone(device).mesh
            error = self._judge(f"{self._what} on one device", single, alone, P(), P(), (), ceiling)
            if math.isfinite(error):
                break
        bound = oracles.sharded_bound("float32", error, len(devices))
        self._judge(self._what, sharded, mesh, params, rows, (need,), bound)

    def _judge(
        self, what: str, block: Block, mesh: Any, params: P, rows: P, needs: Any, bound: float
    ) -> float:
        rig, of_params = self._rig, dict.fromkeys(self._data["params"], params)
        in_specs = {**dict.fromkeys(self._data, rows), "params": of_params}
        out = on_mesh(mesh, {"output": rows, "loss": P(), "grads": of_params})
        data = rig.place("the block's data", self._data, on_mesh(mesh, in_specs))
        step = functools.partial(_with_gradients, block)
        program = rig.compile(what, step, (data,), out, needs, variant=len(rig.task.devices))
        results = rig.run(program, data)
        return training.judge(rig, what, program.devices, results, self._answer, bound)


def _with_gradients(block: Block, data: Tree) -> Tree:
    def loss(params: Tree) -> tuple[jax.Array, jax.Array]:
        output = block(params, *(data[name] for name in ("x", "routes") if name in data))
        return jnp.mean((output - data["y"]) ** 2), output

    with jax.default_matmul_precision("highest"):
        (value, output), grads = jax.value_and_grad(loss, has_aux=True)(data["params"])
    return {"output": output, "loss": value, "grads": grads}
