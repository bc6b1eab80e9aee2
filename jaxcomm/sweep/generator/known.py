"""The regression set: the smallest known program for each bug that some JAX release has."""

from dataclasses import dataclass

from jaxcomm.sweep.generator.program import Argument, Program, ProgramStep, Spec


@dataclass(frozen=True)
class Known:
    """A program that shows a known bug."""

    name: str
    report: str | None  # upstream
    program: Program


def _x(shape: tuple[int, ...], spec: Spec) -> Argument:
    return Argument("x", f"numbers({shape})", spec)


def _integers(name: str, value: object, dtype: str = "int32") -> Argument:
    return Argument(name, f"np.array({value}, np.{dtype})", differentiable=False)


_LINE, _SQUARE, _CUBE = {"a": 2}, {"a": 2, "b": 2}, {"a": 2, "b": 2, "c": 2}

KNOWN = (
    Known(
        "concatenate-partly-replicated",
        "https://github.com/jax-ml/jax/issues/24576",
        Program(
            _SQUARE,
            (_x((4,), ("a",)), Argument("other", "numbers((8,))", ("a",))),
            (ProgramStep("concatenate", "jnp.concatenate([x, other])"),),
            ("a",),
        ),
    ),
    Known(
        "random-partly-replicated",
        "https://github.com/jax-ml/jax/issues/21232",
        Program(
            _SQUARE,
            (_x((8, 8), ("a", None)), _integers("key", [0, 7], "uint32")),
            (ProgramStep("random", "x + jax.random.randint(key, x.shape, 0, 16)"),),
            ("a", None),
        ),
    ),
    Known(
        "dynamic-slice-clamped",
        "https://github.com/openxla/xla/issues/49122",
        Program(
            _LINE,
            (_x((12,), ("a",)), _integers("start", 11)),
            (ProgramStep("dynamic-slice", "lax.dynamic_slice_in_dim(x, start, 4)"),),
            ("a",),
        ),
    ),
    Known(
        "dynamic-update-clamped",
        "https://github.com/openxla/xla/issues/49118",
        Program(
            _LINE,
            (_x((8, 4), ("a", None)), Argument("values", "numbers((1, 4))"), _integers("start", 8)),
            (
                ProgramStep(
                    "dynamic-update", "lax.dynamic_update_slice_in_dim(x, values, start, 0)"
                ),
            ),
            ("a", None),
        ),
    ),
    Known(
        "pool-gradient-overlapping",
        None,
        Program(
            _LINE,
            (_x((8, 8), ("a", None)),),
            (
                ProgramStep(
                    "pool", "lax.reduce_window(x, -np.inf, lax.max, (3, 1), (1, 1), 'SAME')"
                ),
            ),
            (("a", None),),
            cotangent=(8, 8),
        ),
    ),
    Known(
        "convolution-gradient-strided",
        None,
        Program(
            _CUBE,
            (
                _x((1, 4, 16), (None, None, "a")),
                Argument("kernel", "numbers((2, 4, 2))", ("c", ("b", "a"), None), False),
            ),
            (ProgramStep("convolution", "lax.conv_general_dilated(x, kernel, (3,), ((0, 3),))"),),
            ((None, "c", ("a", "b")),),
            cotangent=(1, 2, 6),
        ),
    ),
)
