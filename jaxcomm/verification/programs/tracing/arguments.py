"""Flattens a function's arguments, and rebuilds them as fresh copies of the caller's objects."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr, tree_flatten_with_path

from jaxcomm.core.errors import optional
from jaxcomm.device import compat

NUMBERS = (int, float, complex)
ARRAYS = (jax.Array, np.ndarray, np.generic)

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Arguments:
    """Flattened arguments. NNX objects are split together, to preserve the state they share."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        named, self._outer = tree_flatten_with_path((args, dict(kwargs)), is_leaf=_is_nnx)
        self._items = [item for _, item in named]
        objects = [item for item in self._items if _is_nnx(item)]
        self._graph: Any
        self._graph, state = _nnx().split(objects) if objects else (None, None)
        others = [None if _is_nnx(item) else item for item in self._items]
        self.leaves, self._inner = jax.tree.flatten((others, state))
        self.names = [
            ("args", "kwargs")[path[0].idx] + keystr(path[1:])
            for path, item in named
            if not _is_nnx(item)
        ]
        self.names += [f"state{keystr(path)}" for path, _ in tree_flatten_with_path(state)[0]]

    def rebuilt(self, leaves: Sequence[Any]) -> Call:
        others, state = jax.tree.unflatten(self._inner, leaves)
        objects = iter(_nnx().merge(self._graph, state) if self._graph else ())
        items = [next(objects) if item is None else _own_copy(item) for item in others]
        return jax.tree.unflatten(self._outer, items)  # type: ignore[no-any-return]

    def copied(self) -> Call:
        def duplicate(leaf: Any) -> Any:
            if compat.is_ref(leaf):
                return compat.new_ref(leaf[...])
            return leaf.copy() if isinstance(leaf, ARRAYS) else leaf

        return self.rebuilt(list(map(duplicate, self.leaves)))

    def by_leaf(self, of_pytree_leaves: Sequence[Any]) -> list[Any]:
        """Puts values for the leaves of the positional arguments in the order of `leaves`."""
        given = iter(of_pytree_leaves)
        plain_ones = []
        of_state: dict[int, Any] = {}
        for item in self._items:
            for leaf in jax.tree.leaves(item):
                value = next(given, None)
                if _is_nnx(item):
                    of_state |= {id(each): value for _, each in named_leaves(leaf, "")}
                else:
                    plain_ones.append(value)
        return [*plain_ones, *(of_state.get(id(x)) for x in self.leaves[len(plain_ones) :])]


def named_leaves(tree: Any, root: str) -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its name, also inside older NNX objects, which are not pytrees."""
    for path, leaf in zip(paths_in(tree), jax.tree.leaves(tree), strict=True):
        if _is_nnx(leaf):
            yield from named_leaves(_nnx().state(leaf), root + path)
        else:
            yield root + path, leaf


def paths_in(tree: Any) -> list[str]:
    """Returns each leaf's path. NNX hands JAX a flat list, whose leaves get the model's names."""
    flat, structure = tree_flatten_with_path(tree)
    paths = [keystr(path) for path, _ in flat]
    if not (_nnx() and any(".states[" in path for path in paths)):
        return paths
    named = list(paths)
    # Flax may change what is used here. The plain paths are then still right.
    with contextlib.suppress(Exception):
        numbered = jax.tree.unflatten(structure, [np.asarray(n) for n in range(len(paths))])
        for outer, node in tree_flatten_with_path(numbered, _is_a_flat_model)[0]:
            if _is_a_flat_model(node):
                state = _nnx().state(_nnx().graph.unflatten(node.graphdef, node.state))
                for inner, number in tree_flatten_with_path(state)[0]:
                    keys = (f".{x.key}" if hasattr(x, "key") else str(x) for x in inner)
                    named[int(number)] = keystr(outer) + "".join(keys).removesuffix(".value")
    return named if len(set(named)) == len(paths) else paths


def _is_a_flat_model(node: Any) -> bool:
    return type(node).__name__ == "NodeStates"


def state_of(tree: Any, root: str) -> Iterator[tuple[str, Any]]:
    """Yields a tree's named leaves, and the attributes of the user's own objects among them."""
    for name, leaf in named_leaves(tree, root):
        yield name, leaf
        for attribute, value in vars(leaf).items() if _is_plain_object(leaf) else ():
            yield from named_leaves(value, f"{name}.{attribute}")


def is_array(leaf: Any) -> bool:
    numeric = isinstance(leaf, ARRAYS) and getattr(leaf.dtype, "kind", "") not in ("O", "S", "U")
    return numeric or compat.is_ref(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def plain(leaf: Any) -> Any:
    """Converts a Ref, random key, float0 or unreduced array to an array that NumPy can hold."""
    if compat.is_ref(leaf):
        return plain(leaf[...])
    if getattr(leaf, "dtype", None) == jax.dtypes.float0:  # the gradient of an integer
        return np.zeros(leaf.shape, bool)
    return jax.random.key_data(leaf) if is_key(leaf) else compat.reduced(leaf)


def plain_shape(leaf: Any) -> Any:
    """Returns the type of `plain(leaf)`, for an array that may be deleted or only a shape."""
    if not is_array(leaf):
        return leaf
    like = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return jax.eval_shape(jax.random.key_data, like) if is_key(leaf) else like


def like(leaf: Any, value: Any) -> Any:
    """Reverses `plain`: wraps `value` as a random key, a Ref or an unreduced array."""
    if is_key(leaf):
        impl = jax.random.key_impl(jax.numpy.zeros((), leaf.dtype))
        value = jax.random.wrap_key_data(value, impl=impl)
    return compat.new_ref(value) if compat.is_ref(leaf) else compat.unreduced_like(leaf, value)


def _own_copy(leaf: Any) -> Any:
    """Copies a plain object, as setting its attribute would leave a tracer in the caller's."""
    with optional():
        return copy.copy(leaf) if _is_plain_object(leaf) else leaf
    return leaf


def _is_plain_object(leaf: Any) -> bool:
    home = type(leaf).__module__.partition(".")[0]
    has_attributes = hasattr(leaf, "__dict__") and not (is_array(leaf) or isinstance(leaf, type))
    return has_attributes and home not in ("builtins", "functools", "jax", "jaxlib")


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _is_nnx(value: Any) -> bool:
    base = getattr(_nnx(), "Pytree", None) or getattr(_nnx(), "Object", ())
    return isinstance(value, base)
