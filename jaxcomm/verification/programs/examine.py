"""Compares a function's sharded, single-device, op-by-op and CPU results, and reports events.

Each is compared with the next, the last only on GPUs. The pair that differs shows the culprit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxcomm.core.errors import UsageError, optional
from jaxcomm.core.events import Comparison, Facts, Note, NotTested, Phase
from jaxcomm.core.text import clip, first_line, some
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat
from jaxcomm.device.compat import primitives
from jaxcomm.verification.events import CaseProgress, CaseStage, Caveat, RaisesAlone, Resume
from jaxcomm.verification.programs import proof, sharded
from jaxcomm.verification.programs.expected import Expected
from jaxcomm.verification.programs.keeping import Keeper
from jaxcomm.verification.programs.mesh.dependence import MeshDependence
from jaxcomm.verification.programs.reference import op_by_op
from jaxcomm.verification.programs.reference.reruns import Reference
from jaxcomm.verification.programs.reference.tolerance import (
    LooseTolerance,
    Tolerance,
    depends_on_order,
    tolerance_on_cpu,
)
from jaxcomm.verification.programs.search.diagnose import Failure, diagnose
from jaxcomm.verification.programs.tracing import jaxprs, precision
from jaxcomm.verification.programs.tracing.program import Program
from jaxcomm.verification.programs.tracing.trace import FlatFunction, VerifyRequest, trace

_WORTH_A_SECOND_LOOK = 1e-4  # a sensitivity that float32 would not much improve


class NoReference(UsageError):
    """The function runs, but there is nothing to compare it with."""


@dataclass(frozen=True)
class Subject:
    """A traced function, with what the user has declared about it."""

    program: Program
    function: FlatFunction
    expected: Callable[..., Any] | None = None
    mesh_dependent: bool = False  # on purpose


class _Sides(NamedTuple):
    """The sharded run, and the references that it is compared with."""

    tolerance: Tolerance
    outputs: list[Any]
    compiled: jax.stages.Compiled
    expected: Expected | None


def subject_of(request: VerifyRequest, emit: Emit) -> Subject:
    emit(Phase("trace the function", "trace"))
    return Subject(*trace(request), request.expected, request.mesh_dependent)


class Examination:
    """Runs the comparisons. If `supervised`, a hang costs only a worker. `searches` seeks cures."""

    def __init__(
        self, subject: Subject, emit: Emit, searches: bool, supervised: bool, keeper: Keeper | None
    ) -> None:
        self._subject, self._emit, self._keeper = subject, emit, keeper
        self._searches, self._supervised = searches, supervised
        self._program, self._function = subject.program, subject.function
        self.reference = Reference(self._program, emit)
        self._loud = self._program.with_jaxpr(self._program.callbacks.loud)
        self._replicas_differ: bool | None = None  # in the emulation of a shard_map, if known

    def run(self, resume: Resume | None = None) -> None:
        """Examines the function. `resume` continues the diagnosis of a run that broke down."""
        if resume:
            self._loud, self._keeper = self._program, None
        if self._keeper:
            self._keeper.keep_inputs(self._program, self._program.inputs)
        failure = self._first_failure(resume.broken if resume else None)
        if failure:
            self._enter("searching")
            diagnose(failure, self._searches, dict(resume.attempts if resume else ()), self._emit)

    def _first_failure(self, broken: CaseStage | None) -> Failure | None:
        stepwise = self._op_by_op()
        if broken:
            trusted = stepwise or LooseTolerance(self.reference, self.reference.compiled())
            return Failure(broken, trusted, broke_down=True)
        if stepwise and not compat.platform().virtual and (failure := self._against_cpu(stepwise)):
            return failure
        sides = self._run_manual(stepwise) if self._program.is_manual else self._run_auto(stepwise)
        del stepwise  # its values may be as large as the model
        return sides if isinstance(sides, Failure) else self._judge(*sides)

    def _run_manual(self, stepwise: Tolerance | None) -> _Sides:
        """Runs sharded first, so that a crash of the emulation cannot hide a real failure."""
        early = self._run_sharded() if stepwise else None
        tolerance, wrong = self._one_device(stepwise, "judging")
        outputs, compiled = early or self._run_sharded()
        return _Sides(
            stepwise if wrong and stepwise else tolerance, outputs, compiled, self._expected()
        )

    def _run_auto(self, stepwise: Tolerance | None) -> _Sides | Failure:
        """Checks one device first, as a real job may run this program there too."""
        tolerance, wrong = self._one_device(stepwise, "one device")
        expected = self._expected()
        if stepwise and wrong and (not expected or expected.difference(tolerance)):
            self._report("one device", wrong, ", compiled for one device")
            self._report("judging", self._compare(stepwise, self._run_sharded()[0]))
            return Failure("one device", stepwise)
        if wrong:
            text = f"JAX gets {wrong[0].what} wrong operation by operation, but right when compiled"
            self._emit(Caveat("weak-reference", text))
        if expected and (difference := expected.difference(tolerance)):
            self._emit(Facts(differs_from_expected=True))
            self._keep(self.reference, tolerance.values)
            raise UsageError(f"on one device too, {difference}")
        return _Sides(tolerance, *self._run_sharded(), expected)

    def _judge(
        self,
        tolerance: Tolerance,
        outputs: list[Any],
        compiled: jax.stages.Compiled,
        expected: Expected | None,
    ) -> Failure | None:
        comparisons = self._compare(tolerance, outputs)
        if self._report("judging", comparisons):
            return self._failure("judging", tolerance, outputs)
        if expected and self._report("expected", list(expected.comparisons(tolerance, outputs))):
            self._enter("variants")
            self._keep(self.reference, outputs)
            self._mesh_dependence(self.reference)
            return None
        for remark in proof.other_remarks(self._program, tolerance.values, outputs, compiled):
            self._emit(remark)
        self._enter("variants")
        self._keep(self.reference, outputs)
        seen, finest = proof.sensitivities(tolerance, comparisons), tolerance
        if max(seen.values()) > _WORTH_A_SECOND_LOOK and (again := self._in_float32()):
            finest, outputs = again
            comparisons = self._compare(finest, outputs)
            if self._report("float32", [c for c in comparisons if c.mismatches], ", in float32"):
                return self._failure("float32", finest, outputs)
            self._keep(finest.reference, outputs, is_twin=True)
            finer = proof.sensitivities(finest, comparisons)
            # What is identical only in float32 is known to that type's precision.
            least = float(np.finfo(np.float32).eps)
            seen = {name: min(error, max(finer[name], least)) for name, error in seen.items()}
        proved, remarks = proof.of_a_pass(finest, seen, finest is not tolerance)
        for event in (Note("proof", proved), *remarks):
            self._emit(event)
        if loosely := expected and expected.passed_only_by_noise(tolerance):
            self._emit(Caveat("weak-reference", loosely))
        if (loosely or not expected) and not self._subject.mesh_dependent:
            self._mesh_dependence(finest.reference)
        return None

    def _op_by_op(self) -> LooseTolerance | None:
        self._enter("op by op")
        if not op_by_op.fits_in_memory(self._program.jaxpr):
            self._emit(NotTested("operation by operation, as one of its values is too large"))
            return None
        with NotTested.if_refused("operation by operation", self._emit):
            values, interpreter = self.reference.op_by_op()
            if interpreter.compiled_a_loop:
                gap = "operation by operation inside a loop or branch that was compiled whole"
                self._emit(NotTested(gap))
            saw_all = interpreter.saw_all_replicas and not interpreter.compiled_a_loop
            if interpreter.replicas_differ or saw_all:
                self._replicas_differ = interpreter.replicas_differ
            return LooseTolerance(self.reference, values)
        return None

    def _against_cpu(self, stepwise: Tolerance) -> Failure | None:
        self._enter("judging")
        control = tolerance_on_cpu(self.reference, self._emit)
        if not control or not (wrong := self._wrong(control, stepwise.values)):
            return None
        if depends_on_order(self._program.jaxpr):
            text = f"the CPU gives other values for {some((each.what for each in wrong), 3)}; "
            self._emit(Caveat("weak-reference", text + "are there repeated indices, or ties?"))
            return None
        self._report("op by op", wrong, ", operation by operation")
        return Failure("op by op", control)

    def _one_device(
        self, stepwise: Tolerance | None, stage: CaseStage
    ) -> tuple[Tolerance, list[Comparison]]:
        """Runs compiled on one device. Returns its tolerance, and differences from `stepwise`."""
        self._enter("judging" if stepwise else "op by op")
        with optional(lambda error: self._without_reference(error, stage if stepwise else None)):
            lowered = self.reference.lowered()
            self._enter(stage if stepwise else "op by op")
            values = self.reference.compiled(lowered)
        self._enter("op by op")
        proof.require_numbers(self._program.names, (stepwise.values if stepwise else values))
        self._enter("judging")
        return Tolerance(self.reference, values), self._wrong(stepwise, values) if stepwise else []

    def _without_reference(self, error: Exception, stage: CaseStage | None) -> NoReturn:
        """Raises the right error. `stage` is None if the function does not work op by op either."""
        if stage == "one device":
            raise error
        if stage is None:
            if not self._supervised and jaxprs.holds(self._program.jaxpr, *primitives.CALLBACKS):
                raise error  # the devices might wait forever for one whose callback raises
            self._emit(RaisesAlone(clip(f"{error}".strip().rpartition("\n")[2]) or "an error"))
            errors: list[Exception] = []
            with optional(errors.append):
                self._run_sharded()
            if errors:  # so the error is the function's own
                self._enter("op by op")
                raise error from None
        self._enter("op by op")
        raise NoReference(
            f"it cannot run on one device, so nothing was compared ({first_line(error)})"
        )

    def _expected(self) -> Expected | None:
        if self._subject.expected is None:
            return None
        self._enter("expected")
        self._emit(Phase("compute the expected result", "host"))
        return Expected(self._subject.expected, self._function, self._program)

    def _run_sharded(self) -> tuple[list[Any], jax.stages.Compiled]:
        self._enter("laying out")
        lowered = sharded.lower(self._loud, self._emit)
        self._enter("sharded")
        compiled = sharded.compile_(lowered, self._emit)
        outputs = sharded.run(self._loud, compiled, self._emit)
        self._enter("judging")
        sharded.describe(self._program.layout.mesh, compiled, self._emit)
        return outputs, compiled

    def _in_float32(self) -> tuple[Tolerance, list[Any]] | None:
        """Reruns in float32, which keeps a partitioner's bug but shrinks the noise that hid it."""
        if not precision.is_coarse(self._program.jaxpr):
            return None
        with NotTested.if_refused("in float32", self._emit):
            reference = self.reference.variant(precision.lifted(self._program))
            outputs = sharded.outputs_of(reference.program, self._emit)
            tolerance = Tolerance(reference, reference.quickly())
            if self._wrong(tolerance, outputs):
                # The fault may be in this variant's reference, which is not the user's program.
                stepwise = LooseTolerance(reference, reference.op_by_op()[0])
                return (tolerance if stepwise.accepts(tolerance.values) else stepwise), outputs
            return tolerance, outputs
        return None

    def _keep(self, reference: Reference, outputs: list[Any], is_twin: bool = False) -> None:
        if self._keeper:
            self._keeper.keep(reference, outputs, is_twin)

    def _mesh_dependence(self, reference: Reference) -> None:
        if self._program.is_manual:
            self._enter("variants")
            MeshDependence(self._function, self._program, reference, self._emit).report()

    def _failure(self, stage: CaseStage, tolerance: Tolerance, outputs: list[Any]) -> Failure:
        unreduced = self._replicas_differ
        if unreduced is None and self._program.is_manual:
            unreduced = bool(sharded.unequal_replicas(self._program.names, outputs))
        return Failure(stage, tolerance, outputs, unreduced=bool(unreduced))

    def _compare(self, tolerance: Tolerance, outputs: list[Any]) -> list[Comparison]:
        return sharded.compare(self._program.names, tolerance, outputs)

    def _wrong(self, tolerance: Tolerance, outputs: list[Any]) -> list[Comparison]:
        return sharded.wrong_leaves(self._program.names, tolerance, outputs)

    def _report(self, stage: CaseStage, comparisons: list[Comparison], how: str = "") -> bool:
        """Emits the comparisons, and returns whether any has a mismatch."""
        if any_wrong := any(each.mismatches for each in comparisons):
            self._enter(stage)
        for each in comparisons:
            self._emit(replace(each, what=each.what + how))
        return any_wrong

    def _enter(self, stage: CaseStage) -> None:
        self._emit(CaseProgress(stage))
