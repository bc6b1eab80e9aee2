"""Estimates the work and the memory that a program takes when it runs on one device."""

import contextlib
import math
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from jaxcomm.device.compat import internals, primitives
from jaxcomm.device.compat.internals import Equation, Jaxpr
from jaxcomm.verification.programs.tracing import jaxprs

_CGROUP = Path("/sys/fs/cgroup")
_LIMITS_AND_USAGES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def flop(jaxpr: Jaxpr) -> float:
    """Counts the arithmetic. The body of a while loop counts once, and each branch counts."""
    total = 0.0
    for equation in internals.opened(jaxpr).eqns:
        if bodies := _bodies(equation):
            times = equation.params.get("length", 1) * _copies(equation)
            total += times * sum(map(flop, bodies))
        else:
            results = sum(getattr(each.aval, "size", 0) for each in equation.outvars)
            total += results * 2 * _terms(equation) if _is_a_product(equation) else results
    return total


def peak_bytes(jaxpr: Jaxpr) -> int:
    """Returns the most that is alive at once, if each value is freed after its last use."""
    jaxpr = internals.opened(jaxpr)
    last_use = {id(atom): n for n, each in enumerate(jaxpr.eqns) for atom in each.invars}
    last_use |= {id(atom): len(jaxpr.eqns) for atom in jaxpr.outvars}
    freed = [0] * (len(jaxpr.eqns) + 1)
    alive = peak = sum(_bytes(atom) for atom in (*jaxpr.constvars, *jaxpr.invars))
    for n, equation in enumerate(jaxpr.eqns):
        # A body's inputs are counted here already.
        inner = (
            peak_bytes(x) - sum(map(_bytes, internals.opened(x).invars)) for x in _bodies(equation)
        )
        made = sum(map(_bytes, equation.outvars))
        peak = max(peak, alive + max(made, _copies(equation) * max(inner, default=0)))
        for atom in equation.outvars:
            freed[last_use.get(id(atom), n)] += _bytes(atom)
        alive += made - freed[n]
    return peak


def _bytes(atom: object) -> int:
    aval = getattr(atom, "aval", None)
    return jaxprs.bytes_of(aval) if hasattr(aval, "dtype") else 0


def _bodies(equation: Equation) -> list[Jaxpr]:
    if (called := internals.called_jaxpr(equation)) is not None:
        return [called]
    given = equation.params.values() if equation.primitive.name in primitives.HOLDERS else ()
    parts = (part for each in given for part in (each if isinstance(each, tuple) else [each]))
    return list(filter(jaxprs.is_jaxpr, parts))


def _copies(equation: Equation) -> int:
    is_manual = equation.primitive.name in primitives.MANUAL
    return math.prod(internals.manual_axes(equation).values()) if is_manual else 1


def _is_a_product(equation: Equation) -> bool:
    return equation.primitive.name in primitives.PRODUCTS


def _terms(equation: Equation) -> float:
    """Returns how many products are added into each element of the result."""
    left, right = (atom.aval for atom in equation.invars[:2])
    if equation.primitive.name == "dot_general":
        return math.prod(left.shape[n] for n in equation.params["dimension_numbers"][0][0])
    if equation.primitive.name == "conv_general_dilated":
        features = right.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return float(right.size / max(features, 1))
    return float(left.shape[-1])


def free_on_the_host() -> int | None:
    return min(_room_on_the_host(), default=None)


def _room_on_the_host() -> Iterator[int]:
    with contextlib.suppress(OSError, IndexError):
        yield _field("/proc/meminfo", "MemAvailable") << 10
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield limit - (_field("/proc/self/status", "VmSize") << 10)
    for names in _LIMITS_AND_USAGES:
        with contextlib.suppress(OSError, ValueError, IndexError):
            most, used = (_CGROUP / name for name in names)
            cache = _field(str(most.with_name("memory.stat")), "inactive_file")
            yield int(most.read_text()) - int(used.read_text()) + cache


def _field(path: str, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", Path(path).read_text(), re.M)[0])
