"""Edits and XLA options that may work around a compiler bug."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxcomm.core.events import Operation
from jaxcomm.device import compat
from jaxcomm.device.compat import internals, primitives
from jaxcomm.device.compat.internals import Equation
from jaxcomm.verification.events import EditKind
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.jaxprs import Site
from jaxcomm.verification.programs.tracing.program import Program

_PASSES = (
    *("algsimp", "constant_folding", "cse", "reshape-mover", "transpose-folding", "dot-merger"),
    *("simplify-while-loops", "while-loop-constant-sinking", "simplify-conditional"),
    *("while-loop-invariant-code-motion", "all-reduce-combiner", "all-gather-combiner"),
    *("reduce-scatter-creator", "all-reduce-reassociate", "multi_output_fusion"),
)
_CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_use_xnnpack": False,
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 0,
}
_GPU_OPTIONS = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_command_buffer": "",
    "xla_gpu_enable_latency_hiding_scheduler": False,
    "xla_gpu_autotune_level": 0,
}
_OF_ELEMENTWISE = frozenset(
    ("accuracy", "new_dtype", "weak_type", "sharding", "out_dtype", "y", "name")
)


def optional_passes() -> tuple[str, ...]:
    """Returns the XLA passes to try disabling. XLA ignores those that its backend lacks."""
    return (*_PASSES, "fusion") if compat.platform().virtual else _PASSES


def compiler_options() -> Mapping[str, Any]:
    return _CPU_OPTIONS if compat.platform().virtual else _GPU_OPTIONS


def operations(program: Program, kind: EditKind) -> list[Operation]:
    """Returns the operations that the edit applies to, the likelier culprits first."""
    # Replication spreads forwards, so of the operations that cure, the last is nearest to the bug.
    sites = (site for site in reversed(jaxprs.sites(program.jaxpr)) if _applies(site, kind))
    return list(dict.fromkeys(site.operation for site in sorted(sites, key=_plainness)))


def edited(program: Program, kind: EditKind, chosen: Collection[Operation]) -> Program:
    """Returns the program with the edit around every use of the chosen operations."""
    edits: dict[EditKind, Callable[[Equation], list[Equation]]] = {
        "replicate": functools.partial(_replicated, program=program),
        "reshard": _resharded,
        "barrier": _behind_barriers,
        "isolate": lambda equation: _replicated(equation, program, lax.optimization_barrier),
    }

    def change(site: Site) -> list[Equation]:
        is_chosen = _applies(site, kind) and site.operation in chosen
        return edits[kind](site.equation) if is_chosen else [site.equation]

    return program.with_jaxpr(jaxprs.rewritten(program.jaxpr, change))


def _applies(site: Site, kind: EditKind) -> bool:
    equation = site.equation
    arrays = [each.aval for each in (*equation.invars, *equation.outvars) if _is_array(each)]
    if (
        not arrays
        or internals.called_jaxpr(equation) is not None
        or (equation.effects and _is_leaf(site))
    ):
        return False
    if kind == "barrier":
        return True
    explicit = any(map(compat.has_explicit_axes, arrays))
    if site.within(*primitives.MANUAL) or explicit != (kind == "reshard"):
        return False
    # With explicit axes the body of a loop has its operands' shardings in its types.
    return kind != "reshard" or _is_leaf(site)


def _is_leaf(site: Site) -> bool:
    return site.name not in primitives.HOLDERS


def _is_array(atom: Any) -> bool:
    shape, dtype = getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", None)
    return bool(shape) and dtype != jax.dtypes.float0


def _plainness(site: Site) -> int:
    """Ranks simple operations last, as editing one often cures too but says less about the bug."""
    if site.name in ("dot_general", "reduce_sum", "reduce_max"):
        return 1
    if site.name in ("broadcast_in_dim", "reshape", "squeeze", "transpose", *primitives.HOLDERS):
        return 2
    return 3 if set(site.equation.params) <= _OF_ELEMENTWISE else 0


def _through(equation: Equation, *operations: Callable[[Any], Any]) -> list[Equation]:
    """Passes each operand and result through the operations, of which the first is outermost."""
    if not operations:
        return [equation]
    return jaxprs.surrounded(
        equation,
        functools.partial(jaxprs.instance, jaxprs.template(operations[0]), equation),
        lambda atom: atom.aval if _is_array(atom) else None,
        lambda inner: _through(inner, *operations[1:]),
    )


def _behind_barriers(equation: Equation) -> list[Equation]:
    return _through(equation, lax.optimization_barrier)


def _replicated(equation: Equation, program: Program, *outer: Any) -> list[Equation]:
    assert program.layout.mesh
    whole = NamedSharding(program.layout.mesh, PartitionSpec())

    def constrained(value: Any) -> Any:
        return lax.with_sharding_constraint(value, whole)

    with program.layout.context():
        return _through(
            equation, *((constrained, *outer, constrained) if outer else (constrained,))
        )


def _resharded(equation: Equation) -> list[Equation]:
    """Replicates the operands, then reshards the result, as explicit axes are part of its type."""

    def whole(sharding: Any) -> Any:
        return NamedSharding(sharding.mesh, PartitionSpec())

    def inner_type(atom: Any) -> Any:
        aval = atom.aval
        explicit = _is_array(atom) and compat.has_explicit_axes(aval)
        return aval.update(sharding=whole(aval.sharding)) if explicit else None

    def step(source: Any, target: Any) -> Equation:
        with internals.context_of(equation):
            like = jaxprs.template(lambda x: jax.sharding.reshard(x, whole(target.aval.sharding)))
        return jaxprs.instance(like, equation, source, target, dst_sharding=target.aval.sharding)

    unsharded = jaxprs.with_params(equation, lambda v: isinstance(v, NamedSharding), lambda _: None)
    return jaxprs.surrounded(unsharded, step, inner_type)
