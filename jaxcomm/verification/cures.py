"""Puts a verified workaround into a finding: as a cure, and as words and code for the user."""

import os
from dataclasses import replace

from jaxcomm.core.report import Cure, Finding
from jaxcomm.core.text import assignment, some
from jaxcomm.verification.events import EditKind, Workaround
from jaxcomm.verification.findings import place_lines

_REPLICATE = "x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))"
_BARRIER = "x = jax.lax.optimization_barrier(x)"
_EDITS: dict[EditKind, tuple[str, str]] = {
    "replicate": (
        "replicate the operands and the result of {}: pass each through",
        _REPLICATE,
    ),
    "reshard": (
        "replicate the operands of {}, and give its result its sharding back: pass each through",
        "x = jax.sharding.reshard(x, PartitionSpec())",
    ),
    "barrier": (
        "keep the compiler from combining {} with its neighbours: pass each operand and the result "
        "through",
        _BARRIER,
    ),
    "isolate": (
        "replicate the operands and the result of {}, behind barriers: pass each through",
        f"{_REPLICATE}\n{_BARRIER}\n{_REPLICATE}",
    ),
}
_VERIFIED = "With that the program is right, and without it wrong again."


def with_workaround(found: Finding, workaround: Workaround, quoted: bool) -> Finding:
    if workaround.flag:
        flags = f"{os.environ.get('XLA_FLAGS', '')} {workaround.flag}".strip()
        cure = Cure({"XLA_FLAGS": flags}, verified=True)
        advice = f"Set this flag. {_VERIFIED}\nexport {assignment('XLA_FLAGS', flags)}"
        return replace(found, cure=cure, advice=f"{advice}\n{found.advice}")
    if not workaround.kind:
        return replace(found, evidence=(*found.evidence, "no workaround was found"))
    words, code = _EDITS[workaround.kind]
    places = (
        f"{o.name} at {o.source}" if quoted and o.source else o.name for o in workaround.operations
    )
    change = f"{words.format(some(places))}\n{code}"
    advice = (
        f"{change[0].upper()}{change[1:]}\n{_VERIFIED} For an operation of a gradient, or inside a "
        f"library, change the call on that line.\n{found.advice}"
    )
    operation, lines = workaround.operations[0], found.evidence
    if operation != found.operation:
        lines = (*place_lines("at fault", operation, quoted), *lines)
    cure = Cure({}, verified=True, change=change)
    return replace(found, operation=operation, cure=cure, advice=advice, evidence=lines)
