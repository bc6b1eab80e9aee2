"""Replays a traced program for one device: without its shardings, and with shard_map emulated."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec, Sharding

from jaxcomm.device import compat
from jaxcomm.device.compat import Equation, Jaxpr

Apply = Callable[[Equation, list[Any]], list[Any]]

_LAYOUT_ONLY = frozenset(
    ("sharding_constraint", "reshard", "mesh_cast", "device_put", "layout_constraint", "pvary")
)
_SUMS_OVER_DEVICES = frozenset(("psum", "psum2", "psum_invariant"))


def walk(jaxpr: Jaxpr, arguments: Sequence[Any], apply: Apply) -> list[Any]:
    """Runs a jaxpr with `apply` in place of each of its equations."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(jaxpr.constvars, map(_unplaced, constants), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Any:
        return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

    for equation in jaxpr.eqns:
        outputs = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def scan(
    equation: Equation, inputs: list[Any], body: Callable[[list[Any]], tuple[list[Any], Any]]
) -> tuple[list[Any], Any]:
    """A scan with another body, which may return extras. Those come back stacked."""
    constants, carried = compat.scan_counts(equation)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], Any]:
        outputs, extras = body([*inputs[:constants], *carry, *slices])
        return outputs[:carried], (outputs[carried:], extras)

    rest, params = inputs[constants:], equation.params
    carry, (stacked, extras) = lax.scan(
        step, rest[:carried], rest[carried:], params["length"], params["reverse"]
    )
    return [*carry, *stacked], extras


def holds(jaxpr: Jaxpr, primitive: str) -> bool:
    return any(
        equation.primitive.name == primitive or any(holds(j, primitive) for j in _inner(equation))
        for equation in jaxpr.eqns
    )


class OneDevice:
    """Evaluates a jaxpr as if on one device."""

    def run(self, jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
        return walk(jaxpr, arguments, self.apply)

    def apply(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _LAYOUT_ONLY or (name == "pbroadcast" and "source" not in params):
            return inputs
        if name in ("debug_callback", "debug_print"):
            return []
        if (called := compat.called_jaxpr(equation)) is not None:
            return self.run(called, inputs)
        if name == "scan":
            return scan(equation, inputs, lambda values: (self.run(params["jaxpr"], values), ()))[0]
        if name == "while":
            return self._while(params, inputs)
        if name == "cond":
            branches = [functools.partial(self.run, branch) for branch in params["branches"]]
            return list(lax.switch(inputs[0], branches, inputs[1:]))
        if name == "shard_map":
            return self._shard_map(equation, inputs)
        return self.compute(equation, inputs)

    def compute(self, equation: Equation, inputs: list[Any], **changes: Any) -> list[Any]:
        """One operation that holds no other."""
        name, params = equation.primitive.name, equation.params
        if name in _SUMS_OVER_DEVICES and params.get("axis_index_groups") is None:
            return list(lax.psum(inputs, params["axes"]))
        if name.startswith("all_gather") and params.get("axis_index_groups") is None:
            return [_gathered(inputs[0], params, equation.outvars[0].aval.shape)]
        if name == "ppermute":
            return [_permuted(value, params["axis_name"], params["perm"]) for value in inputs]
        params = {key: None if isinstance(v, Sharding) else v for key, v in params.items()}
        return compat.bind(equation, inputs, params | changes)

    def _while(self, params: dict[str, Any], inputs: list[Any]) -> list[Any]:
        split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: self.run(params["cond_jaxpr"], [*inputs[:split], *carry])[0],
            lambda carry: self.run(params["body_jaxpr"], [*inputs[split:start], *carry]),
            inputs[start:],
        )

    def _shard_map(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        """Each mesh axis becomes a named axis of vmap, where collectives keep their meaning."""
        if "key<rbg>" in (text := str(equation.params["jaxpr"])) or "key<urbg>" in text:
            raise NotImplementedError("vmap changes the numbers that rbg keys give")
        axes = compat.shard_map_axes(equation)
        in_specs, out_specs = compat.shard_map_specs(equation)
        body: Any = functools.partial(self.run, equation.params["jaxpr"])
        for axis in reversed(axes):
            body = jax.vmap(body, axis_name=axis, axis_size=axes[axis])
        outputs = body([_split(x, spec, axes) for x, spec in zip(inputs, in_specs, strict=True)])
        return [_joined(x, spec, axes) for x, spec in zip(outputs, out_specs, strict=True)]


def _inner(equation: Equation) -> Iterator[Jaxpr]:
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if hasattr(item, "eqns"):
                yield item


def _unplaced(constant: Any) -> Any:
    """A constant that the function closed over may live on several devices."""
    if not isinstance(constant, jax.Array) or len(constant.sharding.device_set) == 1:
        return constant
    with jax.ensure_compile_time_eval():
        if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
            data = jnp.asarray(np.asarray(jax.random.key_data(constant)))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(constant))
        return np.asarray(constant)


def _gathered(value: Any, params: dict[str, Any], shape: tuple[int, ...]) -> Any:
    """vmap knows all_gather only over one axis."""
    names = params["axis_name"]
    for name in reversed(names if isinstance(names, tuple) else (names,)):
        value = lax.all_gather(value, name, axis=params["all_gather_dimension"])
    return value.reshape(shape)


def _permuted(value: Any, axis: Any, pairs: Sequence[tuple[int, int]]) -> Any:
    """vmap knows ppermute only for full permutations. Who is sent nothing gets zeros."""
    everyone = lax.all_gather(value, axis)
    sources = np.full(len(everyone), -1, np.int32)
    for source, target in pairs:
        sources[target] = source
    own = jnp.asarray(sources)[lax.axis_index(axis)]
    return jnp.where(own < 0, jnp.zeros_like(value), everyone[own])


def _axes_by_dimension(spec: PartitionSpec, rank: int, axes: dict[str, int]) -> list[list[str]]:
    entries = [*spec, *[None] * (rank - len(spec))]
    return [[a for a in (e if isinstance(e, tuple) else (e,)) if a in axes] for e in entries]


def _split(array: Any, spec: PartitionSpec, axes: dict[str, int]) -> Any:
    """Every position's share, behind one leading dimension for each mesh axis."""
    labels: list[str | int] = list(axes)
    shape, order = [], []
    for dimension, names in enumerate(_axes_by_dimension(spec, array.ndim, axes)):
        sizes = [axes[name] for name in names]
        shape += [*sizes, array.shape[dimension] // math.prod(sizes)]
        order += [*names, dimension]
        labels.append(dimension)
    unused = [axis for axis in axes if axis not in order]
    array = lax.broadcast(jnp.reshape(array, shape), [axes[axis] for axis in unused])
    return jnp.transpose(array, [[*unused, *order].index(label) for label in labels])


def _joined(array: Any, spec: PartitionSpec, axes: dict[str, int]) -> Any:
    """The reverse. Along an axis that the spec leaves out, the first copy stands for all."""
    by_dimension = _axes_by_dimension(spec, array.ndim - len(axes), axes)
    used = [axis for axis in axes if any(axis in names for names in by_dimension)]
    array = array[tuple(slice(None) if axis in used else 0 for axis in axes)]
    order, shape = [], []
    for position, names in enumerate(by_dimension, len(used)):
        order += [*map(used.index, names), position]
        shape.append(array.shape[position] * math.prod(axes[name] for name in names))
    return jnp.reshape(jnp.transpose(array, order), shape)
