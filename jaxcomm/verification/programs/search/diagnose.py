"""The order of a failure's diagnosis: the cards, the operation, a workaround."""

from dataclasses import dataclass
from typing import Any

from jaxcomm.core.text import first_line
from jaxcomm.core.wire import Emit
from jaxcomm.device import compat
from jaxcomm.verification.events import CaseStage, Divergence
from jaxcomm.verification.programs.reference.tolerance import Tolerance
from jaxcomm.verification.programs.search import cards, watch
from jaxcomm.verification.programs.search.workarounds import Attempts, WorkaroundSearch


@dataclass(frozen=True)
class Failure:
    stage: CaseStage
    tolerance: Tolerance  # it holds the right values, and the program
    outputs: list[Any] | None = None  # the wrong ones, of the sharded program
    unreduced: bool = False  # a shard_map's devices differ where it claims one value
    broke_down: bool = False


def diagnose(failure: Failure, searches: bool, known: dict[str, bool], emit: Emit) -> None:
    """`known` holds the attempts of earlier workers."""
    attempts, tolerance = Attempts(known, emit), failure.tolerance
    seeks_a_cure = searches and not failure.unreduced and failure.stage != "op by op"
    if searches and not (compat.platform().virtual or failure.unreduced or failure.broke_down):
        trial = cards.try_cards(failure.stage, tolerance, failure.outputs, emit)
        emit(trial)
        if not trial.clears_the_cards:
            return
    divergence = Divergence(None, unreduced=failure.unreduced)
    if failure.outputs:
        emit(divergence)  # in case the worker does not survive the watching

        def watched() -> bool:
            nonlocal divergence
            try:
                divergence = watch.first_divergence(tolerance, failure.unreduced, emit)
            except Exception as error:
                remark = f"Its intermediate values cannot be watched ({first_line(error)})."
                divergence = Divergence(None, remark=remark, unreduced=failure.unreduced)
            emit(divergence)
            return True

        attempts.succeeds("watch", watched)
    if seeks_a_cure:
        alone_too = failure.stage == "one device"
        WorkaroundSearch(tolerance, attempts, emit).run(divergence.operation, alone_too)
