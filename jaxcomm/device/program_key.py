"""Tells whether a program has been compiled before, without the cost of tracing it again."""

import functools
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any

import jax


def program_key(function: Callable[..., Any], arguments: Any, out_shardings: Any) -> Hashable:
    """Equal only for the same code with the same captured values, shapes, types and layouts."""
    inputs, in_tree = jax.tree.flatten(arguments)
    outputs, out_tree = jax.tree.flatten(out_shardings)
    types = tuple((each.shape, each.dtype, each.sharding) for each in inputs)
    return (_by_value(function, ()), in_tree, types, out_tree, tuple(outputs))


def _by_value(value: Any, within: tuple[int, ...]) -> Any:
    """Checks make their functions anew each time, so those are compared by their parts."""
    if id(value) in within:  # a function that refers to itself
        return within.index(id(value))
    parts: Any
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = (value.__code__, value.__defaults__, value.__kwdefaults__, captured)
    elif isinstance(value, MethodType):
        parts = (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        parts = (value.func, value.args, value.keywords)
    elif isinstance(value, dict):
        parts = value.items()
    elif type(value) in (list, tuple):
        parts = value
    else:
        try:
            hash(value)
        except TypeError:
            return object()  # which equals nothing, so the program is compiled again
        return (type(value), value)
    return (type(value), *(_by_value(part, (*within, id(value))) for part in parts))
