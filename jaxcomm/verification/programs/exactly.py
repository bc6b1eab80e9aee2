"""Examines a generated program, whose arithmetic is exact."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcomm.core.events import Comparison, Facts, Phase
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat, oracles, shards
from jaxcomm.device.compat import internals
from jaxcomm.device.compat.internals import Equation, Jaxpr
from jaxcomm.models.problem import Array
from jaxcomm.verification.events import CaseProgress
from jaxcomm.verification.programs import keeping, reading, sharded
from jaxcomm.verification.programs.evaluator import in_numpy
from jaxcomm.verification.programs.evaluator.kernels import Kernel
from jaxcomm.verification.programs.evaluator.placement import Placement
from jaxcomm.verification.programs.evaluator.plan import Plan, Step
from jaxcomm.verification.programs.evaluator.run import Evaluator
from jaxcomm.verification.programs.reference import places
from jaxcomm.verification.programs.reference.interpreter import OneDevice
from jaxcomm.verification.programs.reference.spread import is_inexact
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.trace import VerifyRequest, trace


class InNumPy(Evaluator):
    """An evaluator only for programs that cannot round, as NumPy sums in its own way."""

    def _kernel(self, step: Step) -> Kernel:
        return in_numpy.kernel(step.equation, with_sums=True) or super()._kernel(step)

    def values_of(self, jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Array]:
        flat, values = jax.make_jaxpr(lambda *xs: OneDevice().run(jaxpr, xs))(*inputs), {}
        with jax.default_device(self.placement.own):
            self.evaluate(Plan(flat, 1), inputs, lambda n, x, _: values.update({n: np.asarray(x)}))
        return [values[n] for n in sorted(values)]


def examine_exactly(request: VerifyRequest, emit: Emit, stepwise: bool = False) -> None:
    """Compares a program exactly. `stepwise` also tests its compilation for one device."""
    by_operations = _op_by_op(request, emit) if stepwise else None
    if not compat.platform().virtual:
        expected = request.expected and with_whole_convolutions(request.expected)
        request = replace(request, fn=with_whole_convolutions(request.fn), expected=expected)
    emit(Phase("compile and run the function on one device", "compile"))
    on_one_device = jax.jit(request.expected or request.fn).lower(*request.args)
    if by_operations is None:
        right = _run(on_one_device, "least", request)
    elif _is_right_on_one_device(on_one_device, by_operations, request, emit):
        right = by_operations
    else:
        return
    emit(CaseProgress("laying out"))
    emit(Phase("trace the function", "trace"))
    program, _ = trace(request)
    lowered = sharded.lower(program, emit)
    emit(CaseProgress("sharded"))
    compiled = sharded.compile_(lowered, emit, effort="unoptimised")
    outputs = sharded.run(program, compiled, emit)
    emit(CaseProgress("judging"))
    sharded.describe(program.layout.mesh, compiled, emit)
    got = dict(zip(program.names, map(reading.shards_of, outputs), strict=True))
    wrong = oracles.exact(got, dict(zip(program.names, right, strict=True)))
    devices = reading.devices_of(outputs)
    emit(Comparison("result", "exact", devices, wrong, digest=shards.digest_of(got)))
    if not wrong:
        keeping.keep_exact(program, outputs, emit)


def with_whole_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rounds after each convolution, also in a gradient. cuDNN may use FFTs or Winograd's rule."""
    like = jaxprs.template(lambda x: jax.lax.round(x.astype(np.float32)))

    def rounded(site: jaxprs.Site) -> list[Equation]:
        equation = site.equation
        if site.name != "conv_general_dilated" or not is_inexact(equation.outvars[0].aval):
            return [equation]
        (result,), rough = equation.outvars, internals.variable(equation.outvars[0].aval)
        return [equation.replace(outvars=[rough]), jaxprs.instance(like, equation, rough, result)]

    def call(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = internals.as_function(jaxprs.rewritten(jaxpr, rounded))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _is_right_on_one_device(
    lowered: jax.stages.Lowered, right: list[Array], request: VerifyRequest, emit: Emit
) -> bool:
    emit(CaseProgress("one device"))
    # No real job compiles with the least effort, so a failure there must recur with full effort.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if all(map(np.array_equal, _run(lowered, "least", request), right)):
            return True
    names = ["result"] if len(right) == 1 else [f"result[{n}]" for n in range(len(right))]
    got = dict(zip(names, map(reading.shards_of, _run(lowered, "full", request)), strict=True))
    if wrong := oracles.exact(got, dict(zip(names, right, strict=True))):
        emit(Facts(wrong_on_one_device=True))
        emit(Comparison("result, compiled for one device", "exact", (0,), wrong))
    return not wrong


def _run(lowered: jax.stages.Lowered, effort: compat.Effort, request: VerifyRequest) -> list[Array]:
    return list(map(np.asarray, jax.tree.leaves(compat.compiled(lowered, effort)(*request.args))))


def _op_by_op(request: VerifyRequest, emit: Emit) -> list[Array]:
    """Evaluates op by op on the CPU, as a GPU would run a lone matmul with the suspect kernel."""
    emit(Phase("evaluate the function operation by operation", "compile"))
    jaxpr = jax.make_jaxpr(request.expected or request.fn)(*request.args)
    return InNumPy(Placement((places.cpu() or jax.devices()[0],))).values_of(jaxpr, request.args)
