"""The figures of an executable, and those of a case as it runs."""

import hashlib
import re
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxcomm.core.costs import Cost
from jaxcomm.core.events import Facts, Phase
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat
from jaxcomm.device.compat import internals
from jaxcomm.verification.programs import sharded
from jaxcomm.verification.programs.costs.hlo import Module
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.program import Program

_MOST_BUFFERS, _MOST_COLLECTIVES = 24, 200
_TIMED_RUNS, _ENOUGH_SECONDS = 10, 5.0


def name_of(leaves: Iterable[Any], static: object = None) -> str:
    """Returns a name for a program that is the same on every release."""
    shapes = [(getattr(x, "shape", ()), named_sharding(x), x) for x in leaves]
    types = [
        (shape, sharding.shard_shape(shape) if sharding else shape, str(getattr(x, "dtype", "")))
        for shape, sharding, x in shapes
    ]
    text = re.sub(r"0x[0-9a-f]+", "", repr((types, static)))
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def named_sharding(leaf: Any) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def with_figures(cost: Cost, compiled: jax.stages.Compiled, text: str | None = None) -> Cost:
    sizes, module = compiled.memory_analysis(), Module(text or compiled.as_text() or "")
    arguments, results, scratch, shared = (
        int(getattr(sizes, f"{part}_size_in_bytes", 0))
        for part in ("argument", "output", "temp", "alias")
    )
    return replace(
        cost,
        arguments=arguments,
        results=results - shared,
        scratch=scratch,
        collectives=module.collectives()[:_MOST_COLLECTIVES],
        buffers=module.buffers()[:_MOST_BUFFERS],
    )


def capacity() -> int:
    return int((jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0))


def uses_of(jaxpr: internals.Jaxpr) -> Facts:
    """Returns the operations and number types of a program, for a sweep to draw on."""
    sites = jaxprs.sites(jaxpr)
    operations = {site.name for site in sites}
    operations |= {"gradient" for site in sites if site.is_of_a_gradient}
    types = {str(getattr(x.aval, "dtype", "")) for site in sites for x in site.equation.outvars}
    return Facts(
        operations=dict.fromkeys(sorted(operations), True), types=dict.fromkeys(sorted(types), True)
    )


def of_a_case(program: Program, emit: Emit) -> None:
    with compat.with_source_lines():
        lowered = sharded.lower(program, emit)
    start = time.perf_counter()
    compiled = sharded.compile_(lowered, emit)
    cost = Cost("", "", len(program.devices), compile_seconds=time.perf_counter() - start)
    times: list[float] = []
    while len(times) < 3 or (len(times) <= _TIMED_RUNS and sum(times) < _ENOUGH_SECONDS):
        emit(Phase("time the function", "connect"))
        placed = jax.block_until_ready(program.placed())
        with program.layout.context():
            start = time.perf_counter()
            jax.block_until_ready(compiled(*placed))
            times.append(time.perf_counter() - start)
    emit(with_figures(replace(cost, capacity=capacity(), step_seconds=(*times[1:],)), compiled))
