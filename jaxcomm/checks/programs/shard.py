"""shard.*: the sharded train step against the single-device and float64 references.

It catches partitioner bugs, wrong reductions and devices that compute wrongly. A pass says
nothing of operations that an MLP does not use.
"""

from jaxcomm.checks.programs import training
from jaxcomm.checks.programs.layouts import LAYOUTS, fitted
from jaxcomm.device.context import CheckContext


def train_step(
    context: CheckContext,
    layout: str,
    dtype: str = "float32",
    optimizer: str = "sgd",
    steps: int = 1,
    always_calibrate: bool = False,
) -> None:
    devices, rules = context.task.devices, LAYOUTS[layout]
    if len(devices) > 1:
        context.note("mesh", rules.mesh_shape(len(devices)))
    can_be_exact = (dtype, optimizer, steps) == ("float32", "sgd", 1)
    calibrated = always_calibrate or context.thorough or not can_be_exact
    for exact in [True] * can_be_exact + [False] * calibrated:
        problem = fitted([(rules, len(devices))], exact=exact, dtype=dtype, optimizer=optimizer)
        bound = training.calibrate(context, problem, devices, steps)
        runs = training.train(context, problem, rules, devices, steps) if devices[1:] else ()
        for number, (results, answer) in enumerate(runs, 1):
            what = training.describe(problem) + (f" {number}" if steps > 1 else "")
            training.judge(context, what, devices, results, answer, bound)


def across_nodes(context: CheckContext) -> None:
    """Each process has its own single-device reference, and judges the shards that it holds."""
    devices, layout = context.task.devices, LAYOUTS["2d"]
    context.note("mesh", layout.mesh_shape(len(devices)))
    for exact in (True, False) if context.thorough else (True,):
        problem = fitted([(layout, len(devices))], exact=exact)
        bound = None if exact else training.calibrate(context, problem, tuple(sorted(context.own)))
        for results, answer in training.train(context, problem, layout, devices):
            training.judge(context, training.describe(problem), devices, results, answer, bound)
    context.gather("finish", "")  # the coordinator must outlive the others' last collective
