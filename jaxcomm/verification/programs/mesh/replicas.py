"""The arguments of a data-parallel pmap, as one replica with the whole batch would get them."""

from typing import Any

import numpy as np

from jaxcomm.device.compat import internals
from jaxcomm.device.compat.internals import Jaxpr
from jaxcomm.verification.programs.tracing.program import Program


class NoMeaning(Exception):
    """With an axis of size 1, the function is not meant to give the same."""


def is_replicated(values: Any) -> bool:
    return np.ndim(values) > 0 and all(row.tobytes() == values[0].tobytes() for row in values)


def inputs_for_one(program: Program, size: int) -> tuple[list[Any], list[Any]]:
    """Two readings: an array of one value may be a mask for the batch, or copies of some state."""
    unmapped = _unmapped(program.jaxpr)
    mapped = {
        n: value
        for n, value in enumerate(program.inputs)
        if n not in unmapped and np.shape(value)[:1] == (size,)
    }
    state = [x for n, x in enumerate(program.inputs) if n not in mapped or is_replicated(x)]
    if not any(np.size(each) > size for each in state):
        raise NoMeaning("no argument is replicated, so it is no data-parallel step")
    batches = {x.shape[1:2] for x in mapped.values() if not is_replicated(x) and not _are_keys(x)}
    if () in batches:
        raise NoMeaning("each device has a number of its own")

    def joined(value: Any, has_masks: bool) -> Any:
        is_mask = has_masks and value.shape[1:2] in batches and (value == value.flat[0]).all()
        if _are_keys(value) or (is_replicated(value) and not is_mask):
            return value[:1]
        return value.reshape(1, -1, *value.shape[2:])

    def reading(has_masks: bool) -> list[Any]:
        return [joined(x, has_masks) if n in mapped else x for n, x in enumerate(program.inputs)]

    return reading(True), reading(False)


def _are_keys(value: Any) -> bool:
    return bool(value.dtype == np.uint32 and value.shape[1:] in ((2,), (4,)))


def _unmapped(jaxpr: Jaxpr) -> set[int]:
    """Its inputs that reach a pmap with `in_axes=None`."""
    places = {id(each): n for n, each in enumerate(internals.opened(jaxpr).invars)}
    found: set[int] = set()
    for equation in jaxpr.eqns:
        if (called := internals.called_jaxpr(equation)) is not None:
            inner = _unmapped(called)
        elif equation.primitive.name == "shard_map":
            inner = {
                n for n, spec in enumerate(internals.shard_map_specs(equation)[0]) if not any(spec)
            }
        else:
            inner = {n for n, axis in enumerate(equation.params.get("in_axes", ())) if axis is None}
        found |= {places[key] for n in inner if (key := id(equation.invars[n])) in places}
    return found
