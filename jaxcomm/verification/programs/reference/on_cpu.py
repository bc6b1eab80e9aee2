"""The CPU's values, as a control for a GPU's libraries and runtime."""

import jax

from jaxcomm.core.events import NotTested
from jaxcomm.core.text import some
from jaxcomm.core.wire import Emit
from jaxcomm.device.compat import primitives
from jaxcomm.device.compat.internals import Jaxpr
from jaxcomm.verification.programs.reference.reruns import Reference
from jaxcomm.verification.programs.reference.tolerance import LooseTolerance
from jaxcomm.verification.programs.tracing import jaxprs


def tolerance_on_cpu(reference: Reference, emit: Emit) -> LooseTolerance | None:
    """Its noise is measured on the CPU too, where a faulty card cannot add to it."""
    jaxpr = reference.program.jaxpr
    free = {site.name for site in jaxprs.sites(jaxpr)} & primitives.UP_TO_THE_BACKEND
    free |= {"rbg keys" for aval in jaxprs.types_in(jaxpr) if "rbg" in str(aval.dtype)}
    if free:
        emit(NotTested(f"against the CPU, whose answers to {some(sorted(free))} may differ"))
        return None
    with NotTested.if_refused("against the CPU", emit):
        on_cpu = reference.variant(reference.program, jax.local_devices(backend="cpu")[0])
        return LooseTolerance(on_cpu, on_cpu.op_by_op()[0])
    return None


def depends_on_order(jaxpr: Jaxpr) -> bool:
    """With repeated indices or ties, which it may have, two backends rightly differ."""
    return any(
        (site.name == "scatter" and not site.equation.params["unique_indices"])
        or (site.name == "sort" and not site.equation.params["is_stable"])
        for site in jaxprs.sites(jaxpr)
        if site.equation.invars[1:]
    )
