"""Puts a program together from its choices: a mesh, one to three steps, and layouts."""

import copy
import math
from collections.abc import Callable

from jaxcomm.sweep.generator import arithmetic, manual, movement, windows
from jaxcomm.sweep.generator.builder import Builder, Choices, Unfit
from jaxcomm.sweep.generator.program import Argument, Program, Shape, Spec

_MOST_STEPS = 3
_MESHES = ((2,), (4,), (2, 2), (2, 2), (3,), (8,), (2, 4), (4, 2), (2, 3), (2, 2, 2), (2, 2, 2))
_SIZES = (2, 4, 4, 8, 8, 8, 6, 12, 16, 1, 3, 5)
_MOST_INPUT_ELEMENTS = 1024
# Each step with its weight. Those with many parameters need more draws.
_STEPS: dict[Callable[[Builder], None], int] = {
    movement.flip: 1,
    movement.roll: 1,
    movement.transpose: 1,
    movement.reshape: 2,
    movement.static_slice: 2,
    movement.pad: 2,
    movement.mirror_pad: 1,
    movement.concatenate: 2,
    movement.repeat: 1,
    movement.mask: 1,
    movement.update: 1,
    movement.dynamic_slice: 2,
    movement.dynamic_update: 2,
    movement.gather: 2,
    movement.scatter: 2,
    arithmetic.reduce: 1,
    arithmetic.cumulative: 1,
    arithmetic.scan: 1,
    arithmetic.sort: 1,
    arithmetic.dot: 2,
    arithmetic.random: 1,
    windows.window_sum: 2,
    windows.pool: 3,
    windows.convolution: 5,
    manual.constraint: 1,
    manual.collective: 2,
}
_WEIGHTED = [step for step, weight in _STEPS.items() for _ in range(weight)]


def pick_mesh(choices: Choices, devices: int) -> dict[str, int]:
    fitting = [mesh for mesh in _MESHES if math.prod(mesh) <= devices]
    sizes = choices.mesh or choices.pick("mesh", fitting)
    return dict(zip("abc", sizes, strict=False))


def compose(choices: Choices, devices: int) -> Program:
    """Draws a short program. Saved reports depend on every draw here, and on every step's text."""
    mesh = pick_mesh(choices, devices)
    steps = {}
    for slot in range(_MOST_STEPS):
        odds = ([False] + [True] * 999, (False, False, True), (False,) * 5 + (True,))[slot]
        if choices.pick(f"step {slot}", odds):
            steps[slot] = choices.pick(f"operation {slot}", _WEIGHTED)
    ranks = (3, 3, 4) if windows.convolution in steps.values() else (1, 2, 2, 3)
    shape: tuple[int, ...] = ()
    for axis in range(choices.pick("rank", ranks)):
        fitting = [n for n in _SIZES if n * math.prod(shape) <= _MOST_INPUT_ELEMENTS]
        shape = (choices.pick(f"size {axis}", fitting), *shape)

    builder = Builder(
        choices, mesh, shape, choices.pick("gradient", (False, False, False, True, True))
    )
    in_spec = builder.layout("x layout", shape)
    for slot, step in steps.items():
        choices.scope = f"step {slot}: "
        attempt = copy.deepcopy(builder, {id(choices): choices})
        try:
            step(attempt)
            builder = attempt
        except Unfit:
            continue
    choices.scope = ""

    limit = f", {builder.largest_input}" if builder.largest_input < math.prod(shape) else ""
    return finished(builder, Argument("x", f"numbers({shape}{limit})", in_spec), shape)


def finished(builder: Builder, x: Argument, shape: Shape) -> Program:
    """Chooses the layout of the result. `shape` is that of x."""
    arguments = [(x, shape), *builder.arguments]
    out_spec: Spec | tuple[Spec, ...]
    if builder.gradient:
        varied = [(each.name, size) for each, size in arguments if each.differentiable]
        out_spec = tuple(builder.layout(f"{name} gradient layout", size) for name, size in varied)
    else:
        out_spec = builder.layout("result layout", builder.shape)
    cotangent = builder.shape if builder.gradient else None
    given = tuple(each for each, _ in arguments)
    return Program(builder.mesh, given, tuple(builder.steps), out_spec, cotangent, builder.type)
