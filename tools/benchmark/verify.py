"""False alarms of jaxcomm.verify on healthy train steps, and whether it sees a lost shard."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from jaxcomm.engine import environment

SEEDS = int(os.environ.get("SEEDS", 100))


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

    from jaxcomm.verification.programs import examine
    from jaxcomm.verification.programs.reference import Reference, Tolerance
    from jaxcomm.verification.programs.traced import TracedFunction, VerifyRequest
    from tools.benchmark import healthy

    def ignore(event: Any) -> None:
        pass

    model = healthy.MODELS[name]
    first = model.arguments(dtype, 0)
    traced = TracedFunction(
        VerifyRequest(healthy.train_step, first, healthy.MESH, healthy.specs(first[0]))
    )
    _, program = examine.run_sharded(traced, ignore)
    reference = Reference(lambda device, inputs: device.run(traced.jaxpr, inputs), ignore)

    def is_wrong(tolerance: Tolerance) -> bool:
        outputs = jax.block_until_ready(program(*traced.placed()))
        return examine.compare(traced, tolerance, outputs, ignore)

    for seed in range(SEEDS):
        leaves = jax.tree.leaves(model.arguments(dtype, seed))
        traced.inputs = [v if isinstance(v, int) else np.array(v) for v in leaves]
        tolerance = Tolerance(reference, list(traced.inputs))
        alarm = is_wrong(tolerance)
        # What is left when the all-reduce drops one of the four data-parallel shards.
        traced.inputs[-1] = weights = traced.inputs[-1].copy()
        weights[: len(weights) // 4] = 0
        yield alarm, is_wrong(tolerance)
