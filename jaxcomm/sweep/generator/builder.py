"""Keeps track of a program while its steps are chosen, so that its result stays defined."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from jaxcomm.sweep.generator.dtypes import FLOAT32
from jaxcomm.sweep.generator.program import Argument, ProgramStep, Shape, Spec

# The largest value in any argument but x.
WEIGHT_LIMIT = 7
T = TypeVar("T")


class Choices:
    """Draws from a seed, or repeats the decisions that it is given."""

    def __init__(self, source: str | Mapping[str, int], mesh: Shape = ()) -> None:
        self._source, self.mesh = source, mesh  # a mesh that is given is not drawn
        self.scope = ""
        self.made: dict[str, int] = {}

    def pick(self, name: str, options: Sequence[T]) -> T:
        label = f"{self.scope}{name}"
        if isinstance(self._source, str):
            # A hash, since Python does not promise that its own generators stay the same.
            digest = hashlib.sha256(f"{self._source}/{label}".encode()).digest()
            number = int.from_bytes(digest[:8], "big") % len(options)
        else:
            number = min(self._source.get(label, 0), len(options) - 1)
        self.made[label] = number
        return options[number]

    def between(self, name: str, least: int, most: int) -> int:
        return self.pick(name, range(least, most + 1))

    def flag(self, name: str, one_in: int = 2) -> bool:
        return self.pick(name, [False] * (one_in - 1) + [True])


class Unfit(Exception):
    """The step does not fit the value so far, and is left out."""


class Builder:
    """A program under construction. Values are integers from 0 to `gain` times x's largest."""

    type = FLOAT32
    most_elements, highest_rank = 4096, 4

    def __init__(self, choices: Choices, mesh: dict[str, int], shape: Shape, gradient: bool):
        self.choices, self.mesh, self.shape, self.gradient = choices, mesh, shape, gradient
        self.arguments: list[tuple[Argument, Shape]] = []
        self.steps: list[ProgramStep] = []
        self.gain = 1
        self.distinct = True
        self._first_size = math.prod(shape)
        self._needs_distinct_input = False

    @property
    def largest_input(self) -> int:
        """Returns the limit on x. No entry of a gradient exceeds the weighted result's sum."""
        weight = WEIGHT_LIMIT * math.prod(self.shape) if self.gradient else 1
        return self.type.largest // (self.gain * weight)

    @property
    def is_exact(self) -> bool:
        return self.largest_input >= (self._first_size if self._needs_distinct_input else 16)

    def axis(self, least_size: int = 1) -> int:
        axes = [axis for axis, size in enumerate(self.shape) if size >= least_size]
        self.require(axes)
        return self.choices.pick("axis", axes)

    def resized(self, axis: int, size: int) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def without(self, axis: int) -> Shape:
        return (*self.shape[:axis], *self.shape[axis + 1 :])

    def require(self, condition: object) -> None:
        if not condition:
            raise Unfit

    def forbid_ties(self) -> None:
        self.require(self.distinct)
        self._needs_distinct_input = True

    def numbers(self, name: str, shape: Shape) -> str:
        """Adds an argument, and returns its name."""
        value = self.type.cast(f"numbers({shape}, {WEIGHT_LIMIT})")
        return self.argument(name, value, shape, True)

    def integers(self, name: str, values: int | list[int], dtype: str = "int32") -> str:
        shape = (len(values),) if isinstance(values, list) and dtype == "int32" else ()
        return self.argument(name, f"np.array({values}, np.{dtype})", shape, False)

    def add(
        self,
        step: ProgramStep,
        shape: Shape | None = None,
        gain: int = 1,
        keeps_distinct: bool = False,
    ) -> None:
        self.shape = self.shape if shape is None else shape
        self.gain *= gain
        self.distinct &= keeps_distinct
        self.require(min(self.shape, default=1) > 0 and math.prod(self.shape) <= self.most_elements)
        self.require(self.is_exact and len(self.shape) <= self.highest_rank)
        self.steps.append(step)

    def layout(self, name: str, shape: Shape, even: bool = True) -> Spec:
        """Draws a spec in which each mesh axis shards one dimension, or none for replication."""
        left, splits = list(shape), [tuple[str, ...]() for _ in shape]
        for axis, size in self.mesh.items():
            fitting = [d for d, n in enumerate(left) if n % size == 0 or (not even and n > 1)]
            dimension = self.choices.pick(f"{name}.{axis}", [None, *fitting, *fitting])
            if dimension is not None:
                left[dimension] = -(-left[dimension] // size)
                first = splits[dimension] and self.choices.flag(f"{name}.{axis}.first")
                held = splits[dimension]
                splits[dimension] = (axis, *held) if first else (*held, axis)
        spec = tuple(axes[0] if len(axes) == 1 else axes or None for axes in splits)
        return spec if any(spec) else ()

    def argument(self, name: str, value: str, shape: Shape, differentiable: bool) -> str:
        spec = self.layout(f"{name} layout", shape)
        taken = sum(each.name.rstrip("0123456789") == name for each, _ in self.arguments)
        name += str(taken + 1) if taken else ""
        self.arguments.append((Argument(name, value, spec, differentiable), shape))
        return name
