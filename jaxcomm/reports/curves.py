"""Picks the scalar results, such as a loss, whose course on both sides is worth drawing."""

from collections.abc import Iterable

from jaxcomm.core import sealing
from jaxcomm.core.report import Curve, Result
from jaxcomm.core.values import IN_FLOAT32, unpacked

_MOST_CURVES = 4


def curves(pairs: Iterable[tuple[Result, Result]]) -> tuple[Curve, ...]:
    found = []
    for old, new in pairs:
        before, after = _scalars(old), _scalars(new)
        found += [
            Curve(old.id, leaf, tuple(values), tuple(after[leaf]))
            for leaf, values in before.items()
            if leaf in after and len({*values, *after[leaf]}) > 1 and len(values) > 1
        ]
    return tuple(sorted(found, key=lambda each: "loss" not in each.leaf.lower())[:_MOST_CURVES])


def _scalars(result: Result) -> dict[str, list[float | None]]:
    """Goes by what a saved report may hold, so that no argument shows."""
    found: dict[str, list[float | None]] = {}
    for leaf in sorted(sealing.sealed(result.values), key=lambda each: each.step):
        is_a_result = not (leaf.is_input or leaf.name.endswith(IN_FLOAT32))
        if is_a_result and leaf.sketch and not leaf.shape and "float" in leaf.dtype:
            value = None if leaf.not_finite else unpacked(leaf.sketch, leaf.norm)[0]
            found.setdefault(leaf.name, []).append(value)
    return found
