"""False alarms of jaxcomm.verify on healthy train steps, and whether it sees a lost shard."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from jaxcomm.engine import environment

SEEDS = int(os.environ.get("SEEDS", 50))


def measure() -> Iterator[Sequence[str]]:
    os.environ.update(environment.for_workers(os.environ, 8, cpu_only=True))
    from tools.benchmark.healthy import MODELS

    yield ("Step under Adam", "Type", "Seeds", "False alarms", "Lost contribution caught")
    for name in MODELS:
        for dtype in ("float32", "bfloat16"):
            alarms, caught = map(sum, zip(*_verdicts(name, dtype), strict=True))
            yield (name, dtype, str(SEEDS), str(alarms), str(caught))


def _verdicts(name: str, dtype: str) -> Iterator[tuple[bool, bool]]:
    """The steps of verify, with its programs compiled once for all seeds."""
    import jax
    import numpy as np

    from jaxcomm.verification.programs import sharded
    from jaxcomm.verification.programs.reference import reruns
    from jaxcomm.verification.programs.reference.tolerance import LooseTolerance, Tolerance
    from jaxcomm.verification.programs.tracing import precision
    from jaxcomm.verification.programs.tracing.trace import VerifyRequest, trace
    from tools.benchmark import healthy

    def ignore(event: Any) -> None:
        pass

    reruns.WORTH_OPTIMISING = 0  # as they serve every seed
    model = healthy.MODELS[name]
    first = model.arguments(dtype, 0)
    own, _ = trace(VerifyRequest(healthy.train_step, first, healthy.MESH, healthy.specs(first[0])))
    programs = [own, precision.lifted(own)] if precision.is_coarse(own.jaxpr) else [own]
    references = [reruns.Reference(program, ignore) for program in programs]
    executables = [sharded.compile_(sharded.lower(each, ignore), ignore) for each in programs]

    def is_wrong(tolerances: list[Tolerance]) -> bool:
        return any(
            sharded.wrong_leaves(own.names, tolerance, sharded.run(program, compiled, ignore))
            for program, compiled, tolerance in zip(programs, executables, tolerances, strict=True)
        )

    for seed in range(SEEDS):
        leaves = jax.tree.leaves(model.arguments(dtype, seed))
        for program in programs:  # the parameters are float32 in either type
            program.inputs[:] = [v if isinstance(v, int) else np.array(v) for v in leaves]
        tolerances = [Tolerance(each, each.compiled()) for each in references]
        stepwise = LooseTolerance(references[0], references[0].op_by_op()[0])
        alarm = is_wrong(tolerances) or not stepwise.accepts(tolerances[0].values)
        # What is left when the all-reduce drops one of the four data-parallel shards.
        for program in programs:
            program.inputs[-1][: len(leaves[-1]) // 4] = 0
        yield alarm, is_wrong(tolerances)
