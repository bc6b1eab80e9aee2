"""A user's function and arguments as a flat program of plain arrays, with its shardings."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxcomm.core.errors import UsageError
from jaxcomm.device import compat

_SCALARS = (bool, int, float, complex)
_ARRAYS = (jax.Array, np.ndarray, np.generic)


class TooFewDevices(UsageError):
    def __init__(self, needed: int) -> None:
        self.needed = needed
        super().__init__(f"the mesh needs {needed} devices, and JAX has {jax.device_count()}")


@dataclass(frozen=True)
class VerifyRequest:
    """What the user gave."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    mesh: Mesh | Mapping[str, int] | None = None
    in_shardings: Any = None
    out_shardings: Any = None
    expected: Callable[..., Any] | None = None


class TracedFunction:
    """It keeps copies of the arguments on the host, so the user's own are never donated."""

    def __init__(self, request: VerifyRequest) -> None:
        self._fn = request.fn
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(request.args)
        self.mesh = _mesh(request, self._leaves)
        specs = request.in_shardings
        if len(request.args) == 1 and not (isinstance(specs, (tuple, list)) and len(specs) == 1):
            specs = (specs,)  # as jax.jit allows
        self._given = _shardings("in_shardings", specs, request.args, self.mesh)
        self._result: Any = None
        try:
            self._trace((*_ARRAYS, *_SCALARS))
        except (TypeError, IndexError, ValueError):
            # A Python number may be a size or a switch, which no traced value can be.
            if not any(isinstance(leaf, _SCALARS) for leaf in self._leaves):
                raise
            self._trace(_ARRAYS)
        self.names = leaf_names(self._result)
        if not any(math.prod(aval.shape) for aval in self.jaxpr.out_avals):
            raise UsageError("the function returns no array to compare")
        self._out = _shardings("out_shardings", request.out_shardings, self._result, self.mesh)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return compat.under_mesh(self.mesh) if self.mesh else contextlib.nullcontext()

    def flat(self, *inputs: Any) -> list[Any]:
        leaves = list(self._leaves)
        for slot, value in zip(self._slots, inputs, strict=True):
            if _is_key(leaves[slot]):
                value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(leaves[slot]))
            leaves[slot] = value
        result = self._fn(*self._structure.unflatten(leaves))
        self._result = jax.tree.map(lambda _: 0, result)
        return [plain(leaf) for leaf in jax.tree.leaves(result)]

    def placed(self) -> list[Any]:
        """Fresh copies of the inputs, laid out as asked."""
        return [
            value if sharding is None or isinstance(value, _SCALARS)
            # On a CPU, device_put may share the host's memory, which donation would overwrite.
            else jax.device_put(value.copy(), sharding)
            for value, sharding in zip(self.inputs, self._in, strict=True)
        ]  # fmt: skip

    def lower(self, placed: Sequence[Any]) -> jax.stages.Lowered:
        """From the same trace as the reference, as a function may differ from call to call."""
        replay = compat.as_function(self.jaxpr)
        program = jax.jit(replay, out_shardings=self._out, donate_argnums=self._donated())
        with self.context():
            return program.lower(*placed)

    def lower_with_extras(
        self, function: Callable[..., tuple[list[Any], Any]], placed: Sequence[Any]
    ) -> jax.stages.Lowered:
        """For a variant of the program that returns its outputs, and more."""
        with self.context():
            return jax.jit(function, out_shardings=(self._out, None)).lower(*placed)

    def _trace(self, dynamic: tuple[type, ...]) -> None:
        self._slots = [n for n, leaf in enumerate(self._leaves) if isinstance(leaf, dynamic)]
        self.inputs = [_on_host(self._leaves[slot]) for slot in self._slots]
        self._in = [self._given[slot] or self._own(self._leaves[slot]) for slot in self._slots]
        placed = self.placed()
        with self.context():
            # A new function each time, as JAX would remember what the last one was given.
            self.jaxpr = jax.make_jaxpr(lambda *inputs: self.flat(*inputs))(*placed)

    def _own(self, leaf: Any) -> Sharding | None:
        """An argument that is already sharded stays as it is. Others are replicated."""
        if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1:
            return plain(leaf).sharding  # type: ignore[no-any-return]
        return NamedSharding(self.mesh, PartitionSpec()) if self.mesh else None

    def _donated(self) -> tuple[int, ...]:
        """JAX ignores what an inner jit donates, so the outer one has to."""
        jaxpr = self.jaxpr.jaxpr
        donated = {
            id(variable)
            for equation in jaxpr.eqns
            for variable, gives in zip(
                equation.invars, equation.params.get("donated_invars", ()), strict=False
            )
            if gives
        }
        return tuple(n for n, variable in enumerate(jaxpr.invars) if id(variable) in donated)


def plain(leaf: Any) -> Any:
    if getattr(leaf, "dtype", None) == jax.dtypes.float0:  # the gradient of an integer
        return np.zeros(leaf.shape, bool)
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def leaf_names(tree: Any) -> list[str]:
    paths = [path for path, _ in jax.tree_util.tree_flatten_with_path(tree)[0]]
    return [f"result{jax.tree_util.keystr(path)}" for path in paths]


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _on_host(leaf: Any) -> Any:
    if type(leaf) in _SCALARS:
        return leaf
    if getattr(leaf, "weak_type", False) and not leaf.ndim:
        return leaf.item()
    return np.array(plain(leaf))


def _mesh(request: VerifyRequest, leaves: Sequence[Any]) -> Mesh | None:
    if isinstance(request.mesh, Mesh):
        return request.mesh
    if request.mesh is None:
        named = jax.tree.leaves((request.in_shardings, request.out_shardings))
        named += [leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array)]
        meshes = [each.mesh for each in named if isinstance(each, NamedSharding)]
        return max((m for m in meshes if isinstance(m, Mesh)), key=lambda m: m.size, default=None)
    return mesh_of(request.mesh)


def mesh_of(axes: Mapping[str, int]) -> Mesh:
    if not (
        isinstance(axes, Mapping) and axes and all(type(n) is int and n > 0 for n in axes.values())
    ):
        raise UsageError(f"the mesh must be a Mesh, or sizes such as {{'data': 4}}, not {axes!r}")
    needed = math.prod(axes.values())
    if needed > jax.device_count():
        raise TooFewDevices(needed)
    return Mesh(np.array(jax.devices()[:needed]).reshape(tuple(axes.values())), tuple(axes))


def _shardings(what: str, specs: Any, tree: Any, mesh: Mesh | None) -> list[Sharding | None]:
    """One for each leaf. A spec may stand for a whole subtree, and may be a plain tuple."""
    count = len(jax.tree.leaves(tree))
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(tree)) and count == 1
    if specs is None or isinstance(specs, Sharding):
        return [specs] * count
    if isinstance(specs, PartitionSpec) or _is_plain_spec(specs, is_leaf):
        if mesh is None:
            raise UsageError(f"{what} holds a PartitionSpec, so a mesh is needed")
        spec = specs if isinstance(specs, PartitionSpec) else PartitionSpec(*specs)
        return [NamedSharding(mesh, spec)] * count
    (children, shape), (child_specs, spec_shape) = _children(tree), _children(specs)
    sequences = isinstance(tree, (tuple, list)) and isinstance(specs, (tuple, list))
    if is_leaf or len(children) != len(child_specs) or not (sequences or shape == spec_shape):
        raise UsageError(f"{what} does not fit the structure: {specs!r} stands for {shape}")
    pairs = zip(child_specs, children, strict=True)
    return [each for spec, child in pairs for each in _shardings(what, spec, child, mesh)]


def _is_plain_spec(specs: Any, for_a_leaf: bool) -> bool:
    """Above a leaf, a tuple is a container unless it is empty or names an axis itself."""
    if type(specs) not in (tuple, list):
        return False
    return for_a_leaf or not specs or any(isinstance(entry, str) for entry in specs)


def _children(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
