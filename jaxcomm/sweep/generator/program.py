"""A generated program."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxcomm.sweep.generator.dtypes import FLOAT32, DType

Shape = tuple[int, ...]
Spec = tuple[str | tuple[str, ...] | None, ...]


@dataclass(frozen=True)
class Argument:
    name: str
    value: str  # an expression
    spec: Spec = ()
    differentiable: bool = True


@dataclass(frozen=True)
class ProgramStep:
    operation: str
    code: str  # an expression for the next x
    plain: str | None = None  # the same without a mesh, where `code` uses one
    calls: tuple["Function", ...] = ()  # those that its code names


@dataclass(frozen=True)
class Function:
    """Steps that another step maps, or uses as a branch."""

    name: str
    steps: tuple[ProgramStep, ...]
    parameters: tuple[str, ...] = ("x",)


@dataclass(frozen=True)
class Program:
    mesh: dict[str, int]
    arguments: tuple[Argument, ...]  # the first is x
    steps: tuple[ProgramStep, ...]
    out_spec: Spec | tuple[Spec, ...]  # for a gradient, one for each differentiable argument
    cotangent: Shape | None = None  # given where the program is the gradient of its steps
    type: DType = FLOAT32  # of the result
    x64: bool = False
    # Compared with its operations run one by one, and required to compile when sharded.
    stepwise: bool = False

    @property
    def operations(self) -> tuple[str, ...]:
        """Programs that fail with the same operations are taken to show one bug."""
        gradient = ("gradient",) * (self.cotangent is not None)
        return (*gradient, *sorted({step.operation for step in all_of(self.steps)}))

    @property
    def title(self) -> str:
        steps = _in_words(self.steps) or "a change of layout"
        return f"the gradient of {steps}" if self.cotangent is not None else steps


def all_of(steps: Sequence[ProgramStep]) -> Iterator[ProgramStep]:
    """Yields the steps, and those of the functions that they call."""
    for step in steps:
        yield step
        for function in step.calls:
            yield from all_of(function.steps)


def _in_words(steps: Sequence[ProgramStep]) -> str:
    def words(step: ProgramStep) -> str:
        inner = ", ".join(_in_words(function.steps) for function in step.calls)
        return f"{step.operation}({inner})" if inner else step.operation

    return " then ".join(map(words, steps))
