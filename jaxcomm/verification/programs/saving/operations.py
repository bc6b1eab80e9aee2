"""Writes one operation of a jaxpr as a call of public JAX that every release accepts."""

import enum
import importlib
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxcomm.device import compat
from jaxcomm.device.compat import primitives
from jaxcomm.device.compat.internals import Equation
from jaxcomm.verification.programs.reference import collectives

Operands = list["Code"]
Params = dict[str, Any]

_RENAMED = {"add_any": "add", **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}}
# These parameters follow from the others, or the public function does not take them.
_IMPLIED = ("update_jaxpr", "update_consts", "weak_type")
_UNCHANGED = ("copy", "copy_p", "name", "stop_gradient", "random_clone")


class NotWritable(Exception):
    """A part of a program cannot be written in a case file."""


class Code(str):
    """Source code, which is written out verbatim."""


def source(value: Any) -> str:
    kind = type(value).__name__
    if isinstance(value, Code):
        return value
    if isinstance(value, enum.Enum) and hasattr(lax, kind):
        return f"lax.{kind}.{value.name}"
    if kind == "Primitive" and hasattr(lax, f"{value.name}_p"):
        return f"lax.{value.name}_p"
    if isinstance(value, np.dtype):
        return f"jnp.{'bool_' if value.kind == 'b' else value.name}"
    if isinstance(value, (np.generic, np.ndarray)):
        return source(value.tolist())
    if isinstance(value, complex):
        return call("complex", value.real, value.imag)
    if isinstance(value, float) and not math.isfinite(value):
        return call("float", str(value))
    if value is None or isinstance(value, (bool, int, float, str)):
        return repr(value)
    if isinstance(value, (NamedSharding, PartitionSpec)):
        return _spec(value.spec if isinstance(value, NamedSharding) else value)
    if hasattr(lax, kind) and (fields := _fields(value)):
        return call(f"lax.{kind}", **fields)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{source(k)}: {source(v)}' for k, v in value.items())}}}"
    if isinstance(value, (tuple, list)):
        items = ", ".join(map(source, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    raise NotWritable(f"it has a parameter of the type {kind}")


def call(function: str, /, *args: Any, **kwargs: Any) -> Code:
    named = (f"{name}={source(value)}" for name, value in kwargs.items())
    return Code(f"{function}({', '.join([*map(source, args), *named])})")


def _fields(value: Any) -> dict[str, Any]:
    """Returns the fields that are not at their defaults, as older releases lack some of those."""
    names = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", ())
    defaults = getattr(value, "_field_defaults", {})
    given = {name: getattr(value, name) for name in names}
    return {name: x for name, x in given.items() if name not in defaults or defaults[name] != x}


def _spec(spec: PartitionSpec) -> str:
    free = Code("P.UNCONSTRAINED")
    axes = [free if x is PartitionSpec.UNCONSTRAINED else x for x in compat.partitions(spec)]
    if compat.unreduced_axes(spec):
        raise NotWritable("it holds an unreduced array")
    return call("P", *axes)


def expression(equation: Equation, operands: Operands) -> str:
    """Returns an equation's source, which evaluates to a list if it has several results."""
    name = equation.primitive.name.replace("-", "_")
    params = {k: v for k, v in equation.params.items() if v is not None and k not in _IMPLIED}
    if sharding := params.pop("sharding", None) or params.pop("out_sharding", None):
        params |= {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
    if name in _UNCHANGED:
        return operands[0]
    if collectives.is_collective(equation):
        return _collective(equation, operands)
    if name.startswith("random_") and name != "random_gamma":
        drawn = _random(equation, operands)
        return f"[{drawn}]" if equation.primitive.multiple_results else drawn
    if name.startswith("reduce_window_"):
        return _window(name.rpartition("_")[2], equation, operands[0])
    if name in ("reduce_max", "reduce_min"):
        return call(f"jnp.{name.removeprefix('reduce_')}", *operands, params["axes"])
    if name in ("reduce_and", "reduce_or", "reduce_xor"):
        zero = call("np.zeros", (), equation.outvars[0].aval.dtype)
        start = Code(f"~{zero}" if name == "reduce_and" else zero)
        combine = Code(name.replace("reduce_", "lax.bitwise_"))
        return call("lax.reduce", *operands, start, combine, params["axes"])
    if name in ("argmax", "argmin"):
        return call(f"lax.{name}", *operands, *params["axes"], params["index_dtype"])
    if name in _SPECIAL:
        return _SPECIAL[name](operands, params, equation.outvars[0].aval)
    return _by_name(_RENAMED.get(name, name), operands, params) or _bound(equation, operands)


def _by_name(name: str, operands: Operands, params: Params) -> str | None:
    for home, module in (("lax", lax), ("lax.linalg", lax.linalg)):
        try:
            signature = inspect.signature(getattr(module, name))
            signature.bind(*operands, **params)
        except (AttributeError, TypeError):
            continue
        asked = {k: v for k, v in params.items() if v is not signature.parameters[k].default}
        return call(f"{home}.{name}", *operands, **asked)
    return None


def _bound(equation: Equation, operands: Operands) -> str:
    """Falls back on binding the primitive, whose parameters may differ in another release."""
    public = vars(importlib.import_module("jax.extend.core.primitives"))
    if name := next((name for name, x in public.items() if x is equation.primitive), None):
        return call(f"primitives.{name}.bind", *operands, **equation.params)
    raise NotWritable(f"{equation.primitive.name} cannot be written in a case file")


def _collective(equation: Equation, operands: Operands) -> str:
    name, params = equation.primitive.name, equation.params
    given = {"axis_name": tuple(map(str, collectives.axes_of(equation)))} | {
        public: params[key]
        for key, public in _OF_COLLECTIVES.items()
        if params.get(key) is not None
    }
    if name in primitives.PSUM_SCATTERS:
        name = "psum_scatter"
    elif name in primitives.PSUMS or name in primitives.ALL_GATHERS:
        name = "psum" if name in primitives.PSUMS else "all_gather"
    if name == "ragged_all_to_all":
        return call(f"lax.{name}", *operands, **given)
    operand = operands if equation.primitive.multiple_results else operands[0]
    return call(f"lax.{name}", operand, **given)


_OF_COLLECTIVES = {
    **{key: key for key in ("axis_index_groups", "tiled", "scatter_dimension", "perm", "source")},
    **{key: key for key in ("split_axis", "concat_axis")},
    "all_gather_dimension": "axis",
}


def _random(equation: Equation, operands: Operands) -> str:
    name, params = equation.primitive.name.removeprefix("random_"), equation.params
    impl = getattr(params.get("impl"), "name", None)
    if len(equation.outvars) > 1 or params.get("order") is not None:
        raise NotWritable("random bits in several streams or another order have no public form")
    if name in ("wrap", "unwrap"):
        wraps = {"impl": impl} if impl else {}
        return call(f"jax.random.{'wrap_' * bool(impl)}key_data", *operands, **wraps)
    key, bits = Code("key"), np.dtype(f"uint{params.get('bit_width', 32)}")
    function = {
        "seed": f"lambda key: {call('jax.random.key', key, impl=impl)}",
        "split": f"lambda key: {call('jax.random.split', key, params.get('shape'))}",
        "bits": f"lambda key: {call('jax.random.bits', key, params.get('shape'), bits)}",
        "fold_in": "jax.random.fold_in",
    }[name]
    # The primitives take whole arrays of keys, and the public functions one.
    shapes = [variable.aval.shape for variable in equation.invars]
    shape = np.broadcast_shapes(*shapes)
    for _ in shape:
        function = f"jax.vmap({function})"
    pairs = zip(operands, shapes, strict=True)
    return call(
        f"({function})",
        *(x if s == shape else call("jnp.broadcast_to", x, shape) for x, s in pairs),
    )


def _window(how: str, equation: Equation, operand: Code) -> str:
    dtype = equation.outvars[0].aval.dtype
    exact = not jnp.issubdtype(dtype, jnp.inexact)
    least, most = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if exact else (-np.inf, np.inf)
    start = call("np.array", {"sum": 0, "max": least, "min": most}[how], dtype)
    combine = Code(f"lax.{how.replace('sum', 'add')}")
    return call("lax.reduce_window", operand, start, combine, **equation.params)


def _pick(params: Params, *names: str) -> Params:
    return {name: params[name] for name in names if name in params}


_SPECIAL: dict[str, Callable[[Operands, Params, Any], str]] = {
    "axis_index": lambda x, p, out: call("lax.axis_index", _names(p["axis_name"])),
    "concatenate": lambda x, p, out: call("lax.concatenate", x, p["dimension"]),
    "convert_element_type": lambda x, p, out: call("lax.convert_element_type", *x, out.dtype),
    "dynamic_slice": lambda x, p, out: call("lax.dynamic_slice", x[0], x[1:], p["slice_sizes"]),
    "dynamic_update_slice": lambda x, p, out: call("lax.dynamic_update_slice", *x[:2], x[2:]),
    "empty": lambda x, p, out: call("jnp.zeros", out.shape, out.dtype),
    "empty2": lambda x, p, out: call("jnp.zeros", out.shape, out.dtype),
    "iota": lambda x, p, out: call("lax.broadcasted_iota", **p),
    "one_minus_square": lambda x, p, out: f"(1 + {x[0]}) * (1 - {x[0]})",
    "optimization_barrier": lambda x, p, out: call("lax.optimization_barrier", x),
    "reduce_sum": lambda x, p, out: call("jnp.sum", *x, p["axes"], out.dtype),
    "reduce_prod": lambda x, p, out: call("jnp.prod", *x, p["axes"], out.dtype),
    "sort": lambda x, p, out: call("lax.sort", x, **p),
    "split": lambda x, p, out: call(
        "jnp.split", *x, list(itertools.accumulate(p["sizes"]))[:-1], p["axis"]
    ),
    "stack": lambda x, p, out: call("jnp.stack", x, p["axis"]),
    "tile": lambda x, p, out: call("jnp.tile", *x, p["reps"]),
    "top_k": lambda x, p, out: call(
        "lax.top_k", *x, p["k"], **(_pick(p, "axis") if p.get("axis") != out.ndim - 1 else {})
    ),
    "unstack": lambda x, p, out: call("jnp.unstack", *x, axis=p["axis"]),
}


def _names(axes: Any) -> tuple[str, ...]:
    return tuple(map(str, axes if isinstance(axes, (tuple, list)) else (axes,)))
