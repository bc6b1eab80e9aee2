"""Reduces what a saved report keeps of a user's arrays, so that no argument can be read from it.

Within a run all sketches are whole, so `gate` and `bisect` lose nothing.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jaxcomm.core.values import KeptLeaf, packed, relative_gap, unpacked

# So few digits that very many arrays have each digest, and none can be found by trying.
_DIGITS, _DIGITS_OF_MANY = 4, 8
_ALIKE = 3.3e-6  # well above rounding, and unlike any usual learning rate


def sealed(leaves: Sequence[KeptLeaf]) -> tuple[KeptLeaf, ...]:
    """Seals the leaves of one result. Those without a variety hold nothing of the user's."""
    arguments = defaultdict(list)
    for leaf in leaves:
        if leaf.is_input:
            arguments[leaf.step].append(leaf)
    joint = {step: _joint_digest(each) for step, each in arguments.items()}
    return tuple(
        _sealed(leaf, arguments[leaf.step], joint.get(leaf.step, ""))
        if leaf.variety and not leaf.is_sealed
        else leaf
        for leaf in leaves
    )


def short_digest(of_all_results: str | None, leaves: Sequence[KeptLeaf]) -> str | None:
    """Shortens a result's own digest, or drops it if it covers an argument. `leaves` are sealed."""
    repeats_one = any(not (leaf.is_input or leaf.sketch) for leaf in leaves)
    return None if repeats_one else of_all_results and of_all_results[:_DIGITS]


def _repeats(result: KeptLeaf, argument: KeptLeaf) -> bool:
    """Tells whether a result has an argument's values, even in another type."""
    has_its_norm = math.isclose(result.norm, argument.norm, rel_tol=_ALIKE)
    is_alike = has_its_norm and result.norm and relative_gap(argument, result) <= _ALIKE
    return result.digest == argument.digest or bool(is_alike)


def _joint_digest(arguments: Sequence[KeptLeaf]) -> str:
    """Only beside a larger argument, which cannot be guessed, does a digest hide the small ones."""
    if all(leaf.variety == "few" for leaf in arguments):
        return ""
    return hashlib.sha256("".join(leaf.digest for leaf in arguments).encode()).hexdigest()


def _sealed(leaf: KeptLeaf, arguments: Sequence[KeptLeaf], joint: str) -> KeptLeaf:
    if leaf.variety == "many":
        return replace(leaf, digest=leaf.digest[:_DIGITS_OF_MANY], is_sealed=True)
    if not (leaf.is_input or any(_repeats(leaf, each) for each in arguments)):
        return replace(as_one_sum(leaf), digest=leaf.digest[:_DIGITS], is_sealed=True)
    digest = (joint if leaf.variety == "few" else leaf.digest)[:_DIGITS]
    return replace(
        leaf, digest=digest, norm=0.0, sketch="", noise="", not_finite="", is_sealed=True
    )


def as_one_sum(leaf: KeptLeaf) -> KeptLeaf:
    """Adds up a sketch under fixed weights. Reports hold such sums, so they may never change."""
    sums, noises = unpacked(leaf.sketch, leaf.norm), unpacked(leaf.noise, leaf.norm)
    if len(sums) <= 1:
        return leaf
    weights = [1 + math.sqrt(n + 1.3) * 97 % 1 for n in range(len(sums))]
    total = math.fsum(weight * each for weight, each in zip(weights, sums, strict=True))
    noise = math.hypot(*(weight * each for weight, each in zip(weights, noises, strict=False)))
    # A report holds only finite numbers, and the noise in float32.
    total = total if math.isfinite(total) else 0.0
    unit = abs(total) or 1.0
    share = packed([min(1e38, noise / unit)]) if leaf.noise else ""
    return replace(leaf, norm=abs(total), sketch=packed([total / unit]), noise=share)


def sealed_like(leaves: Sequence[KeptLeaf], others: Sequence[KeptLeaf]) -> tuple[KeptLeaf, ...]:
    """Seals leaves for a comparison with `others`, if those are sealed."""
    if not any(each.is_sealed for each in others):
        return tuple(leaves)
    # An earlier release did not count a leaf's values, and may have given it another name.
    is_alike = [each.shape for each in leaves] == [each.shape for each in others]
    theirs = {(x.step, x.name): y.variety for x, y in zip(leaves, others, strict=False) if is_alike}
    theirs |= {(each.step, each.name): each.variety for each in others}
    return sealed(
        [replace(x, variety=x.variety or theirs.get((x.step, x.name)) or "many") for x in leaves]
    )
