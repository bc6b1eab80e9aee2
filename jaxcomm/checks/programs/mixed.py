"""mixed.*: what the GPU models of a machine that has several can do together."""

import base64
import json
import math

import numpy as np

from jaxcomm.checks.programs import training
from jaxcomm.checks.programs.layouts import LAYOUTS, fitted
from jaxcomm.device import oracles
from jaxcomm.device.context import CheckContext
from jaxcomm.models.problem import Array


def mesh(context: CheckContext) -> None:
    """Launches one program over all models, with no earlier step that could fail first."""
    devices, layout = context.task.devices, LAYOUTS["data"]
    problem = fitted([(layout, len(devices))], exact=True)
    for results, answer in training.train(context, problem, layout, devices):
        training.judge(context, training.describe(problem), devices, results, answer, None)


def groups_agree(context: CheckContext) -> None:
    """Runs one step on each group, and compares each with float64 and then with the other."""
    (first, second), layout = context.task.groups, LAYOUTS["data"]
    for exact in (True, False):
        problem = fitted([(layout, len(first)), (layout, len(second))], exact=exact)
        what, right = training.describe(problem), {}
        for group in (group for group in (first, second) if group[0] in context.own):
            bound = training.calibrate(context, problem, group)
            results, answer = next(training.train(context, problem, layout, group))
            if math.isfinite(training.judge(context, what, group, results, answer, bound)):
                right[group] = context.read(what, results)
        want = {name: copies[0].values for name, copies in right.get(first, {}).items()}
        if context.task.split:
            want = _of_first_process(context, want)
        if not want or second not in right:
            continue
        between, both = f"{what}, one model against another", first + second
        if exact:
            context.record(between, "exact", both, oracles.exact(right[second], want))
        else:
            # Two healthy groups may err in opposite directions.
            twice = 2 * oracles.sharded_bound(problem.dtype, math.inf, len(both))
            context.record_calibrated(between, both, right[second], want, twice)


def _of_first_process(context: CheckContext, leaves: dict[str, Array]) -> dict[str, Array]:
    """Gets the first process's leaves via the supervisor, not over a link. Each is one message."""

    def handed_over(text: str) -> str:
        return context.gather("compare the results", text)[0]

    shapes = json.loads(handed_over(json.dumps({name: x.shape for name, x in leaves.items()})))
    received = {}
    for name, shape in shapes.items():
        text = handed_over(base64.b64encode(leaves[name].tobytes()).decode() if leaves else "")
        received[name] = np.frombuffer(base64.b64decode(text), np.float32).reshape(shape)
    return received
