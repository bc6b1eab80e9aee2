"""One pipeline stage on its own mesh: its programs, and the checks of their results."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcomm.checks.programs import training
from jaxcomm.checks.programs.layouts import Layout, on_mesh
from jaxcomm.core.task import Devices
from jaxcomm.core.topology import split_evenly
from jaxcomm.device import oracles
from jaxcomm.device.context import CheckContext, CompiledProgram
from jaxcomm.device.proof import ANY_COLLECTIVE
from jaxcomm.device.transport.resharding import sharding_of
from jaxcomm.device.transport.tiles import Placement
from jaxcomm.models import mlp
from jaxcomm.models.data import solved
from jaxcomm.models.problem import Array, Problem, Tree, layer_name


def boundary(layout: Layout, devices: Devices) -> Placement:
    """Returns how activations and their gradients are sharded at a stage's boundary."""
    return Placement(devices, layout.mesh_shape(len(devices)), (layout.batch, layout.model))


class PlacedStage:
    """A pipeline stage whose state is on its devices and whose programs are compiled."""

    def __init__(
        self, context: CheckContext, problem: Problem, layout: Layout, number: int
    ) -> None:
        self._context, self._problem, self._layout, self._number = context, problem, layout, number
        self._devices = context.task.groups[number]
        layers = split_evenly(tuple(range(problem.layers)), len(context.task.groups))[number]
        self._model = mlp.Stage(problem, layers)
        self._is_last = layers[-1] == problem.layers - 1
        context.phase("compute the float64 reference", "host")
        self._data, self._answer = solved(problem, context.task.seed)
        self._outputs = self._own(self._answer.outputs)
        if not self._is_last:
            del self._outputs["loss"]
        self._boundary = sharding_of(context, boundary(layout, self._devices))
        self._mesh = context.mesh(self._devices, layout.mesh_shape(len(self._devices)))
        state = self._own({"params": self._data.params, "moments": self._data.moments})
        self._state = context.place("parameters", state, self._shardings(state))
        # Compiling ahead lets the stages of several processes do it side by side.
        self._programs = self._compile_all()
        self._inputs: dict[int, jax.Array] = {}
        self._parts: list[Tree] = []

    def forward(self, micro_batch: int, x: jax.Array | None) -> jax.Array | None:
        """Runs forward. The first stage gets None and reads the batch; the last only saves `x`."""
        if x is None:
            x = self._context.place("a micro-batch", self._data.x[micro_batch], self._boundary)
        else:
            want = self._answer.inputs[self._model.layers[0]][micro_batch]
            x = self._judged("incoming activations", x, want, self._context.task.devices)
        self._inputs[micro_batch] = x
        if self._is_last:
            return None
        want = self._answer.inputs[self._model.layers[-1] + 1][micro_batch]
        return self._judged("activations", self._run("forward pass", x)["x"], want, self._devices)

    def backward(self, micro_batch: int, grad: jax.Array | None) -> jax.Array:
        """Runs the backward pass. The last stage gets None and starts from the loss."""
        if grad is None:
            grad = self._context.place("targets", self._data.y[micro_batch], self._boundary)
        else:
            want = self._answer.input_grads[self._model.layers[-1] + 1][micro_batch]
            grad = self._judged("incoming gradient", grad, want, self._context.task.devices)
        results = self._run("backward pass", self._inputs.pop(micro_batch), grad)
        input_grad = results.pop("input_grad")
        self._parts.append(results)
        want = self._answer.input_grads[self._model.layers[0]][micro_batch]
        return self._judged("input gradient", input_grad, want, self._devices)

    def update(self, bound: float | None) -> None:
        results = self._run("update", self._state["moments"], self._parts)
        # Exact values are judged at each boundary, which keeps a fault inside its stage.
        involved = self._devices if self._problem.exact else self._context.task.devices
        what = f"{training.describe(self._problem)} of stage {self._number}"
        training.judge(self._context, what, involved, results, self._outputs, bound)

    def _compile_all(self) -> dict[str, CompiledProgram]:
        model, params, programs = self._model, self._state["params"], {}

        def add(name: str, function: Callable[..., Tree], inputs: list[Any], out: Tree) -> None:
            programs[name] = self._context.compile(
                f"{name} of stage {self._number}",
                function,
                (params, *inputs),
                out,
                [ANY_COLLECTIVE] if name == "backward pass" else (),
            )

        def like(shape: tuple[int, ...], sharding: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)

        x = like(self._problem.batch_shape[1:], self._boundary)
        part: Tree = {key: self._outputs[key] for key in ("grads", "loss") if key in self._outputs}
        of_part = self._shardings(part)
        if not self._is_last:
            add("forward pass", lambda p, x: {"x": model.forward(p, x)}, [x], {"x": self._boundary})
        backward = model.backward_from_loss if self._is_last else model.backward
        add("backward pass", backward, [x, x], {**of_part, "input_grad": self._boundary})
        parts = [jax.tree.map(lambda a, s: like(a.shape, s), part, of_part)]
        inputs = [self._state["moments"], parts * self._problem.micro_batches]
        add("update", model.update, inputs, self._shardings(self._outputs))
        return programs

    def _run(self, name: str, *inputs: Any) -> Tree:
        results: Tree = self._context.run(self._programs[name], self._state["params"], *inputs)
        return results

    def _judged(self, leaf: str, array: jax.Array, want: Array, involved: Devices) -> jax.Array:
        """Checks an array at the boundary. Wrong values are replaced, so they do not spread."""
        if not self._problem.exact:
            return array
        what = f"{leaf} of stage {self._number}"
        mismatches = oracles.exact(self._context.read(what, {leaf: array}), {leaf: want})
        if self._context.record(what, "exact", involved, mismatches):
            return array
        replaced: jax.Array = self._context.place(leaf, want.astype(np.float32), self._boundary)
        return replaced

    def _shardings(self, tree: Tree) -> Tree:
        shardings: Tree = on_mesh(self._mesh, self._layout.state_specs(tree))
        return shardings

    def _own(self, tree: Tree) -> Tree:
        layers = set(range(self._problem.layers)) - set(self._model.layers)
        foreign = {layer_name(layer) for layer in layers}
        return {
            key: self._own(value) if isinstance(value, dict) else value
            for key, value in tree.items()
            if key not in foreign
        }
