"""shard.*: the sharded train step against the single-device and float64 references.

It catches partitioner bugs, wrong reductions and devices that compute wrongly. A pass says
nothing of operations that an MLP does not use.
"""

from jaxcomm.checks.programs import training
from jaxcomm.checks.programs.layouts import LAYOUTS, fitted
from jaxcomm.device.context import Rig


def train_step(
    rig: Rig,
    layout: str,
    dtype: str = "float32",
    optimizer: str = "sgd",
    steps: int = 1,
    always_calibrate: bool = False,
) -> None:
    devices, rules = rig.task.devices, LAYOUTS[layout]
    rig.note("mesh", rules.mesh_shape(len(devices)))
    can_be_exact = (dtype, optimizer, steps) == ("float32", "sgd", 1)
    calibrated = always_calibrate or rig.thorough or not can_be_exact
    for exact in [True] * can_be_exact + [False] * calibrated:
        problem = fitted([(rules, len(devices))], exact=exact, dtype=dtype, optimizer=optimizer)
        bound = training.calibrate(rig, problem, devices, steps)
        runs = training.train(rig, problem, rules, devices, steps)
        for number, (results, answer) in enumerate(runs, 1):
            what = training.describe(problem) + (f" {number}" if steps > 1 else "")
            training.judge(rig, what, devices, results, answer, bound)


def across_nodes(rig: Rig) -> None:
    """Each process has its own single-device reference, and judges the shares that it holds."""
    devices, layout = rig.task.devices, LAYOUTS["2d"]
    rig.note("mesh", layout.mesh_shape(len(devices)))
    for exact in (True, False) if rig.thorough else (True,):
        problem = fitted([(layout, len(devices))], exact=exact)
        bound = None if exact else training.calibrate(rig, problem, tuple(sorted(rig.own)))
        for results, answer in training.train(rig, problem, layout, devices):
            training.judge(rig, training.describe(problem), devices, results, answer, bound)
    rig.gather("finish", "")  # the coordinator must outlive the others' last collective
