"""Compiles a program with XLA's GPU compiler, for cards that need not be there.

The program is exported from the devices that it was written for, and called on devices that
exist only to compile for.
"""

import contextlib
import functools
import math
import os
import re
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxcomm.core.costs import Cost, in_bytes
from jaxcomm.core.errors import optional
from jaxcomm.core.events import Phase
from jaxcomm.core.targets import CARDS, Card
from jaxcomm.core.text import clip, first_line
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat
from jaxcomm.device.compat import internals, primitives
from jaxcomm.verification.events import CaseProgress, Caveat
from jaxcomm.verification.programs.costs import measuring
from jaxcomm.verification.programs.costs.hlo import Module
from jaxcomm.verification.programs.tracing import arguments, jaxprs
from jaxcomm.verification.programs.tracing.layout import Layout
from jaxcomm.verification.programs.tracing.program import Program
from jaxcomm.verification.programs.tracing.trace import VerifyRequest, trace

_CARDS_OF_A_HOST = 8
_BUFFERS_SHOWN = 5
_TEE_SECONDS = 10
_HOST = "pinned_host"
_WITHOUT_A_CARD = {"xla_gpu_autotune_level": 0}
# What fails only because there is no card, or none of NVIDIA's libraries.
_NEEDS_A_CARD = re.compile(
    r"deviceless|stream_?exec|cuInit|cuDNN|cuSOLVER|cuSPARSE|No (registered|FFI handler)", re.I
)


def by_shapes(request: VerifyRequest) -> Program:
    """Traces a function without reading or copying any argument."""
    leaves = arguments.Arguments(request.args, request.kwargs).leaves
    return trace(replace(request, copies=list(map(arguments.plain_shape, leaves))))[0]


def compile_for(model: str, program: Program, name: str, emit: Emit) -> None:
    """Emits the program's figures on that GPU, or why it has none."""
    card, errors = CARDS[model], list[Exception]()
    emit(CaseProgress("target"))
    emit(Phase(f"compile for the {model}", "compile"))
    if obstacle := _obstacle(card) or _callback_in(program):
        return emit(Caveat("not-compiled", f"it was not compiled for the {model}: {obstacle}"))
    exported = None
    with optional(errors.append), warnings.catch_warnings(), compat.with_source_lines():
        warnings.simplefilter("ignore")  # of a jit around pmap, and of unused donations
        layout = _as_its_own_jit_asks(program)
        exported = _exported(program, layout)
        lowered = _lowered(card, program, layout, exported)
    for error in errors:
        # Only an operation that has no form for GPUs is the program's fault so far.
        if not (isinstance(error, NotImplementedError) and "platform cuda" in str(error)):
            text = f"jaxcomm cannot move it to the {model}"
            return emit(Caveat("not-compiled", text, (clip(first_line(error), 400),)))
    if exported and not errors:
        with optional(errors.append):
            cost = Cost(name, model, exported.nr_devices, capacity=card.memory_mib << 20)
            emit(cost := _less_the_host(_compiled(lowered, cost), program, layout))
            if cost.memory > cost.capacity:
                needs, has = in_bytes(cost.memory), in_bytes(cost.capacity)
                text = f"it needs {needs} of each {model}, which has {has}"
                lines = (cost.parts, *map(str, cost.buffers[:_BUFFERS_SHOWN]))
                emit(Caveat("out-of-memory", text, lines))
    for error in errors:
        emit(_of_a_refusal(error, model))


def _of_a_refusal(error: Exception, model: str) -> Caveat:
    said = (clip(first_line(error), 400),)
    if _NEEDS_A_CARD.search(str(error)):
        return Caveat("not-compiled", f"it cannot be compiled without a real {model}", said)
    cause = "out-of-memory" if "RESOURCE_EXHAUSTED" in str(error) else "does-not-compile"
    return Caveat(cause, f"it does not compile for the {model}", said)


def devices_of(program: Program) -> int:
    return len(_as_its_own_jit_asks(program).devices) or 1


@functools.cache
def _obstacle(card: Card) -> str:
    """Compiles a trivial program, so that a missing plugin is not taken for the program's fault."""
    errors: list[Exception] = []
    with optional(errors.append):
        there = compat.single_device_sharding(_devices(card, 1)[0])
        x = jax.ShapeDtypeStruct((8,), np.float32, sharding=there)
        with compat.without_mesh():
            compat.compiled(jax.jit(jax.lax.sin).lower(x), extra=_WITHOUT_A_CARD)
    install = f"pip install jax-cuda12-plugin=={metadata.version('jaxlib')} nvidia-cuda-nvcc-cu12"
    return "".join(f"that needs `{install}` ({clip(first_line(error))})" for error in errors)


def _callback_in(program: Program) -> str:
    return "it takes values from a callback" * jaxprs.holds(program.jaxpr, *primitives.CALLBACKS)


@functools.cache
def _devices(card: Card, count: int) -> list[Any]:
    hosts = f"1x{-(-count // _CARDS_OF_A_HOST)}x{min(count, _CARDS_OF_A_HOST)}"
    found = topologies.get_topology_desc(platform="cuda", target_config=card.config, topology=hosts)
    return list(found.devices[:count])


def _compiled(lowered: jax.stages.Lowered, cost: Cost) -> Cost:
    with tempfile.TemporaryDirectory(prefix="jaxcomm-") as dumps, _copy_of_errors() as log:
        start = time.perf_counter()
        # Before JAX 0.10, only a dump has the text of a program for such devices.
        dumping = {"xla_dump_to": dumps, "xla_dump_hlo_pass_re": "^spmd-partitioning$"}
        compiled = compat.compiled(lowered, extra=_WITHOUT_A_CARD | dumping)
        cost = replace(cost, compile_seconds=time.perf_counter() - start)
        before, after = (
            max(
                (path.read_text() for path in Path(dumps).glob(f"*{stage}.txt")),
                key=len,
                default="",
            )
            for stage in ("before_spmd-partitioning", "after_optimizations")
        )
        cost = replace(cost, rematerialised=Module(before).rematerialised(log()))
    return measuring.with_figures(cost, compiled, after)


def _less_the_host(cost: Cost, program: Program, layout: Layout) -> Cost:
    """Without a card, XLA counts arguments and results that are offloaded to the host."""

    def sizes(avals: Sequence[Any], shardings: Sequence[Any]) -> list[int]:
        return [
            math.prod(each.shard_shape(aval.shape)) * aval.dtype.itemsize
            if each and each.memory_kind == _HOST
            else 0
            for aval, each in zip(avals, shardings, strict=True)
        ]

    inputs = sizes(program.jaxpr.in_avals, layout.inputs)
    made = sum(sizes(program.jaxpr.out_avals, layout.outputs))
    made = max(made - sum(inputs[n] for n in program.donated()), 0)
    arguments, results = max(cost.arguments - sum(inputs), 0), max(cost.results - made, 0)
    return replace(cost, arguments=arguments, results=results)


def _lowered(
    card: Card, program: Program, layout: Layout, exported: export.Exported
) -> jax.stages.Lowered:
    cards = np.array(_devices(card, exported.nr_devices))
    flat = Mesh(cards, ("card",))

    def on_the_cards(mesh: Mesh) -> Mesh:
        return compat.with_devices(mesh, cards.reshape(mesh.devices.shape))

    def moved(sharding: Any) -> Sharding | None:
        if not _is_concrete(sharding):
            return None
        # In older releases the CPU's default memory has a name that a GPU lacks.
        kind = _HOST if sharding.memory_kind == _HOST else None
        return NamedSharding(on_the_cards(sharding.mesh), sharding.spec, memory_kind=kind)

    mesh = on_the_cards(layout.mesh) if layout.mesh and layout.mesh.size == cards.size else None
    there = Layout(mesh, tuple(map(moved, layout.inputs)), tuple(map(moved, layout.outputs)))
    # An empty argument puts the program on the cards, even if no other says so.
    anchor = jax.ShapeDtypeStruct(
        (0,), np.int8, sharding=NamedSharding(mesh or flat, PartitionSpec())
    )
    avals, used = program.jaxpr.in_avals, set(exported.module_kept_var_idx)
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) if n in used else anchor
        for n, (x, sharding) in enumerate(zip(avals, there.inputs, strict=True))
    ]

    def with_the_unused(*inputs: Any) -> Any:
        blank = (jax.numpy.zeros(each.shape, each.dtype) for each in avals)
        return exported.call(*(inputs[n] if n in used else x for n, x in enumerate(blank)))

    call = jax.jit(
        with_the_unused,
        out_shardings=list(there.outputs),
        donate_argnums=program.donated(),
        keep_unused=True,
    )
    with there.context():
        return call.lower(*shapes, anchor)


def _exported(program: Program, layout: Layout) -> export.Exported:
    """The export never leaves this process, so its custom calls need not be stable ones."""
    shapes = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
        for aval, sharding in zip(program.jaxpr.in_avals, layout.inputs, strict=True)
    ]
    function = jax.jit(internals.as_function(program.jaxpr), out_shardings=list(layout.outputs))
    with layout.context():
        text = function.trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
        calls = set(re.findall(r'custom_call @"?([^\s("]+)', text))
        unchecked = list(map(export.DisabledSafetyCheck.custom_call, calls))
        return export.export(function, platforms=["cuda"], disabled_checks=unchecked)(*shapes)


def _as_its_own_jit_asks(program: Program) -> Layout:
    """The user's jit is one equation of the program, and its shardings hold for the whole."""
    jaxpr, asked = internals.opened(program.jaxpr), dict[int, Sharding]()
    for equation in jaxpr.eqns:
        for atoms, name in ((equation.invars, "in_shardings"), (equation.outvars, "out_shardings")):
            pairs = zip(atoms, equation.params.get(name, ()), strict=False)
            asked |= {id(atom): each for atom, each in pairs if _is_concrete(each)}

    def of(atoms: Sequence[Any], given: Sequence[Sharding | None]) -> tuple[Sharding | None, ...]:
        return tuple(asked.get(id(atom), each) for atom, each in zip(atoms, given, strict=True))

    layout = program.layout
    return Layout(layout.mesh, of(jaxpr.invars, layout.inputs), of(jaxpr.outvars, layout.outputs))


def _is_concrete(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)


@contextlib.contextmanager
def _copy_of_errors() -> Iterator[Callable[[], str]]:
    """Copies standard error, where XLA warns. tee passes it on even if XLA aborts this process."""
    with tempfile.TemporaryFile("w+", errors="replace") as copy, open(os.dup(2)) as original:
        command, kept = ["tee", f"/dev/fd/{copy.fileno()}"], [copy.fileno()]
        tee = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=original, pass_fds=kept)
        assert tee.stdin
        with tee.stdin:
            os.dup2(tee.stdin.fileno(), 2)

        def finish() -> str:
            os.dup2(original.fileno(), 2)
            with contextlib.suppress(subprocess.TimeoutExpired):
                tee.wait(_TEE_SECONDS)
            return copy.read()

        try:
            yield finish
        finally:
            finish()
