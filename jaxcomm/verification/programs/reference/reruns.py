"""The runs of a program on one device."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcomm.core.errors import optional
from jaxcomm.core.events import Phase, PhaseKind
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat
from jaxcomm.device.compat import JaxDevice, internals
from jaxcomm.device.compat.internals import Jaxpr
from jaxcomm.models.problem import Array
from jaxcomm.verification.programs.reference.interpreter import OneDevice
from jaxcomm.verification.programs.reference.noise import Jittered, Widened
from jaxcomm.verification.programs.reference.op_by_op import OpByOp
from jaxcomm.verification.programs.reference.spread import Spread
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.jaxprs import Site
from jaxcomm.verification.programs.tracing.program import Program

# Computes a list of arrays from the inputs, with the interpreter that it is given.
Replay = Callable[[OneDevice, Sequence[Any]], list[Any]]

RERUNS, RERUNS_AT_ONCE = 32, 8
_MOST_TURNS = 1_000_000
WORTH_OPTIMISING = 10_000  # elements in the average operation


class Reference:
    """Runs a program and its variants on one device, compiling each when it is first needed."""

    def __init__(
        self,
        program: Program,
        emit: Emit,
        device: JaxDevice = None,
        replay: Replay | None = None,
    ) -> None:
        self.program, self._emit, self._device = program, emit, device
        self._replay = replay or (lambda one, inputs: one.run(program.jaxpr, inputs))
        self._compiled: dict[str, Any] = {}
        self._kernels: dict[Any, Any] = {}
        self.most_turns = _MOST_TURNS  # the limit on a while loop's iterations in a variant

    def variant(
        self, program: Program, device: JaxDevice = None, replay: Replay | None = None
    ) -> "Reference":
        other = Reference(program, self._emit, device, replay)
        other.most_turns = self.most_turns
        return other

    def with_inputs(self, inputs: list[Any], emit: Emit) -> "Reference":
        """Returns a reference for other inputs of the same types, which reuses the executables."""
        other = self.variant(replace(self.program, inputs=inputs))
        other._compiled, other._emit = self._compiled, emit
        return other

    def op_by_op(self) -> tuple[list[Array], OpByOp]:
        last = 0.0

        def alive() -> None:
            nonlocal last
            if time.monotonic() > last + 1:
                last = time.monotonic()
                self._phase("evaluate the function operation by operation", "compile")

        interpreter = OpByOp(alive, self._kernels)
        with self._alone():
            outputs = self._replay(interpreter, self._typed_inputs())
            values = list(map(np.asarray, outputs))
        if not interpreter.compiled_a_loop:
            self.most_turns = 100 + 10 * interpreter.longest_loop
        return values, interpreter

    def lowered(self) -> jax.stages.Lowered:
        with self._alone():
            replay = jax.jit(lambda *inputs: self._replay(OneDevice(), inputs))
            return replay.lower(*self.program.inputs)

    def compiled(self, lowered: jax.stages.Lowered | None = None) -> list[Array]:
        """Runs the program, compiled with full effort unless it emulates a shard_map or pmap."""
        if "the function" not in self._compiled:
            self._phase("compile the function", "compile")
            effort: compat.Effort = "least" if self.program.is_manual else "full"
            self._compiled["the function"] = compat.compiled(lowered or self.lowered(), effort)
        return self.run("the function", self._compiled["the function"])

    def quickly(self) -> list[Array]:
        """Runs with the least compiler effort, as a variant tests the program, not the compiler."""
        return self._rerun("a variant", OneDevice, (), self._typed_inputs())

    def widened(self) -> list[Array] | None:
        """Runs with every sum in float64. Returns None if some operation has no float64 form."""
        inputs = self._typed_inputs()
        with optional(), compat.with_float64():
            return self._rerun("the float64 rerun", Widened, (), inputs)
        return None

    def jittered(
        self,
        roughness: float,
        freely: bool = False,
        inputs: Iterator[list[Any]] | None = None,
        numbers: range = range(RERUNS),
    ) -> Iterator[list[Array]]:
        """Yields the outputs of jittered reruns. `inputs` may give each rerun its own inputs."""
        seeds = np.random.default_rng(int(roughness)).integers(2**32, size=RERUNS, dtype=np.uint32)
        effort = _effort_for_many_runs(self.program.jaxpr)
        for seed in seeds[numbers]:
            settings = (seed, np.float32(roughness), np.bool_(freely))
            given = next(inputs) if inputs else None
            yield self._rerun("the jittered rerun", Jittered, settings, given, effort)

    def free_spread(
        self,
        roughness: float = 1.0,
        numbers: range = range(RERUNS_AT_ONCE),
        inputs: Iterator[list[Any]] | None = None,
    ) -> Spread:
        """Measures how far reruns in which anything may round are from a run without noise."""
        calm = next(self.jittered(0.0))
        return Spread.over(self.jittered(roughness, True, inputs, numbers), calm)

    @functools.cached_property
    def usual_spread(self) -> Spread:
        """The default spread is cached, as both judging and keeping the values use it."""
        return self.free_spread()

    def run(self, name: str, compiled: Any, *settings: Any, inputs: Any = None) -> list[Array]:
        self._phase(f"run {name}", "host")
        given = self.program.on_host()
        with self._alone():
            return list(map(np.asarray, compiled(*settings, *(inputs or given))))

    def _rerun(
        self,
        name: str,
        kind: Callable[..., OneDevice],
        settings: tuple[Any, ...],
        inputs: list[Any] | None,
        effort: compat.Effort = "least",
    ) -> list[Array]:
        def rerun(*values: Any) -> list[Any]:
            interpreter = kind(*values[: len(settings)])
            interpreter.most_turns = self.most_turns
            return self._replay(interpreter, values[len(settings) :])

        if name not in self._compiled:
            self._phase(f"compile {name}", "compile")
            with self._alone():
                lowered = jax.jit(rerun).lower(*settings, *(inputs or self.program.inputs))
            self._compiled[name] = compat.compiled(lowered, effort, tuned=False)
        return self.run(name, self._compiled[name], *settings, inputs=inputs)

    def _typed_inputs(self) -> list[Array]:
        pairs = zip(self.program.on_host(), self.program.jaxpr.in_avals, strict=True)
        return [np.asarray(value).astype(aval.dtype, copy=False) for value, aval in pairs]

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        device = self._device or jax.local_devices()[0]
        with compat.without_mesh(), jax.default_device(device), compat.without_debug_checks():
            yield

    def _phase(self, name: str, kind: PhaseKind) -> None:
        self._emit(Phase(f"{name} on one device", kind))


def _effort_for_many_runs(jaxpr: Jaxpr) -> compat.Effort:
    def elements(site: Site) -> int:
        size = sum(getattr(each.aval, "size", 0) for each in site.equation.outvars)
        while site.parent:
            site = site.parent
            size *= site.equation.params.get("length", 1)
            size *= (
                math.prod(internals.manual_axes(site.equation).values()) if site.is_manual else 1
            )
        return int(size)

    sizes = list(map(elements, jaxprs.sites(jaxpr)))
    return "full" if sum(sizes) > WORTH_OPTIMISING * len(sizes) else "least"
