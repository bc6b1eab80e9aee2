"""Compares the values that two reports have kept, and names the first change."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from jaxcomm.core import sealing
from jaxcomm.core.causes import finding
from jaxcomm.core.report import Cure, Finding, Result
from jaxcomm.core.text import assignment, count, some
from jaxcomm.core.values import BUCKETS, IN_FLOAT32, KeptLeaf, relative_gap, unpacked

Pair = tuple[KeptLeaf, KeptLeaf]

_SHOWN = 4
_SLIGHT, _GROSS = 1e-3, 0.5  # changes of an input
_AMPLIFICATION = 100  # the most that one step is taken to amplify a slight change
_THREEFRY = "JAX_THREEFRY_PARTITIONABLE"
# Thresholds in units of the noise, which is itself the largest deviation of several reruns.
_IN_ONE_BUCKET, _IN_ALL_BUCKETS = 5.0, 2.0
_FIT = 0.05  # the fraction of a change that a common factor may leave unexplained
_FEW_BUCKETS = BUCKETS // 4


@dataclass(frozen=True)
class LeafChange:
    """A change beyond the leaf's noise."""

    leaf: KeptLeaf  # the old one
    size: float  # relative to the leaf's norm
    how: str  # ends a sentence that starts with the leaf's name
    is_plain: bool = False  # clearly not accumulated rounding, such as a common factor


def change_of(old: KeptLeaf, new: KeptLeaf) -> LeafChange | None:
    """Returns any change beyond the old leaf's noise. A wrong new leaf may have any noise."""
    if old.shape != new.shape:
        shapes = (f"[{leaf.shape.replace('x', ', ')}]" for leaf in (old, new))
        return LeafChange(old, 1.0, f"changed its shape from {' to '.join(shapes)}", True)
    if not old.is_input and bool(old.sketch) != bool(new.sketch):
        how = "now repeats an argument" if old.sketch else "repeated an argument, and now does not"
        return LeafChange(old, 1.0, how)
    if not (old.sketch and new.sketch):
        differs = old.digest != new.digest
        return (
            LeafChange(old, 1.0, "differs, and a report keeps no values of it") if differs else None
        )
    if old.digest == new.digest and (not old.is_sealed or relative_gap(old, new) < _SLIGHT):
        return None
    if _is_one_sum(old) or _is_one_sum(new):
        old, new = sealing.as_one_sum(old), sealing.as_one_sum(new)
    if old.not_finite != new.not_finite:
        counts = f"{new.not_finite or 'none'}, and were {old.not_finite or 'none'}"
        return LeafChange(old, 1.0, f"has other NaN or infinite elements: they are {counts}", True)
    before, after = unpacked(old.sketch, old.norm), unpacked(new.sketch, new.norm)
    if len(before) != len(after):
        return LeafChange(old, 1.0, f"changed its type from {old.dtype} to {new.dtype}")
    gaps = [b - a for a, b in zip(before, after, strict=True)]
    noise = unpacked(old.noise, old.norm) or [0.0] * len(gaps)
    is_whole = math.prod(int(n or 1) for n in old.shape.split("x")) <= len(gaps)
    # A rare jump, as at a ReLU's kink, may fall into another bucket than it did in the reruns.
    least = 0.0 if is_whole else math.hypot(*noise) / math.sqrt(len(noise))
    beyond = [n for n, gap in enumerate(gaps) if abs(gap) > _IN_ONE_BUCKET * max(noise[n], least)]
    all_over = len(gaps) == BUCKETS and math.hypot(*gaps) > _IN_ALL_BUCKETS * math.hypot(*noise)
    if old.noise and not (beyond or all_over):
        return None
    size = math.hypot(*gaps) / (math.hypot(*before) or math.hypot(*after) or 1.0)
    if len(gaps) == 1 and gaps[0] and is_whole and not old.is_input:
        return LeafChange(old, size, f"went from {before[0]:.7g} to {after[0]:.7g}")
    if _is_one_sum(old) and size and not math.isclose(after[0], -before[0], rel_tol=_SLIGHT):
        return LeafChange(old, size, f"changed, in a sum of its elements by {_percent(size)}")
    if factor := _factor(before, after, gaps):
        return LeafChange(old, size, factor, size > _FIT and len(gaps) > _FEW_BUCKETS)
    how = f"changed by {_percent(size)}" if size else "changed a little"
    if is_whole and beyond:
        worst = max(beyond, key=lambda n: abs(gaps[n]))
        how += f", in {len(beyond)} of {len(gaps)} elements and most in element {worst}"
    elif 0 < len(beyond) <= _FEW_BUCKETS and _rest(gaps, beyond) <= _FIT * math.hypot(*gaps):
        how = f"changed in a few elements, by about {_percent(size)} of its norm"
    elif len(gaps) > 1 and abs(new.norm - old.norm) <= 1e-3 * size**2 * old.norm:
        how += " and kept its norm: its order or its signs differ"
    return LeafChange(old, size, how)


def _is_one_sum(leaf: KeptLeaf) -> bool:
    return leaf.is_sealed and leaf.variety != "many" and leaf.shape.strip("1x") != ""


def _factor(before: Sequence[float], after: Sequence[float], gaps: Sequence[float]) -> str:
    unit = math.hypot(*before)
    if not unit or not any(after):
        return "is all zeros" if unit else "was all zeros, and is not" if any(after) else ""
    factor = sum(a / unit * b for a, b in zip(before, after, strict=True)) / unit
    if math.dist([factor * a for a in before], after) >= _FIT * math.hypot(*gaps):
        return ""
    if math.isclose(factor, -1, rel_tol=_FIT):
        return "has the opposite sign"
    return f"is {factor:.{6 if abs(factor - 1) < 0.01 else 3}g} times what it was"


def _rest(gaps: Sequence[float], without: Sequence[int]) -> float:
    return math.hypot(*(gap for n, gap in enumerate(gaps) if n not in without))


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


@dataclass
class ValueChanges:
    """Changes by result id. A result in neither dictionary is the same up to rounding."""

    changed: dict[str, str] = field(default_factory=dict)
    not_compared: dict[str, str] = field(default_factory=dict)  # and why
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class _Call:
    """One run of a program, in both reports."""

    old: Result
    new: Result
    step: int
    order: int
    inputs: list[Pair]
    outputs: list[Pair]
    unmatched: list[str]

    @property
    def at(self) -> str:
        return f"at step {self.step}, " if self.step else ""


def compare_values(pairs: Sequence[tuple[Result, Result]]) -> ValueChanges:
    found, of_a_command = ValueChanges(), list[_Call]()
    for old, new in itertools.starmap(_on_equal_terms, pairs):
        if new.known.made_nan and not old.known.made_nan:
            _report_whole(old.id, "an operation gives NaN, and none did", found)
        elif not (old.values and new.values):
            if old.digest != new.digest:
                side = "new" if old.values else "old"
                found.not_compared[old.id] = f"the {side} report keeps no values"
        elif old.values[0].order:
            of_a_command += _calls(old, new)
            is_longer = 0 < old.known.calls < max(leaf.step for leaf in new.values)
            if is_longer and old.status != "fail":
                why = f"the old side made only {count(old.known.calls, 'call')} of it"
                found.not_compared[old.id] = why
        else:
            _follow(list(_calls(old, new)), found)
    _follow(sorted(of_a_command, key=lambda call: call.order), found)
    return found


def _on_equal_terms(old: Result, new: Result) -> tuple[Result, Result]:
    """Reduces the side that keeps more, where the other is from a saved report."""
    if not any(leaf.is_sealed for leaf in (*old.values, *new.values)):
        return old, new

    def reduced(one: Result, other: Result) -> Result:
        values = sealing.sealed_like(one.values, other.values)
        return replace(one, values=values, digest=sealing.short_digest(one.digest, values))

    return reduced(old, new), reduced(new, old)


def are_identical(old: Result, new: Result) -> bool:
    old, new = _on_equal_terms(old, new)
    before, after = (
        [(x.digest, x.is_sealed and x.norm) for x in r.values if not x.is_input] for r in (old, new)
    )
    is_kept = all(leaf.digest for leaf in old.values if not leaf.is_input)
    return is_kept and old.digest == new.digest and (before == after or not (before and after))


def _calls(old: Result, new: Result) -> Iterator[_Call]:
    sides: dict[int, tuple[list[KeptLeaf], list[KeptLeaf]]] = defaultdict(lambda: ([], []))
    for side, result in enumerate((old, new)):
        for leaf in result.values:
            sides[leaf.step][side].append(leaf)
    for step, (before, after) in sides.items():
        inputs, twins, outputs = (
            _paired(
                *([leaf for leaf in leaves if _role(leaf) == role] for leaves in (before, after))
            )
            for role in ("input", "twin", "output")
        )
        matched = {leaf.name for leaf, _ in outputs}
        left = [
            leaf.name for leaf in before if _role(leaf) == "output" and leaf.name not in matched
        ]
        if before:
            yield _Call(old, new, step, before[0].order, inputs, outputs + twins, left)


def _role(leaf: KeptLeaf) -> str:
    return "input" if leaf.is_input else "twin" if leaf.name.endswith(IN_FLOAT32) else "output"


def _paired(before: list[KeptLeaf], after: list[KeptLeaf]) -> list[Pair]:
    """Pairs leaves by name, or by position if a new release of a library has renamed them."""
    by_name = {leaf.name: leaf for leaf in after}
    renamed = any(leaf.name not in by_name for leaf in before)
    if renamed and [leaf.shape for leaf in before] == [leaf.shape for leaf in after]:
        return list(zip(before, after, strict=True))
    return [(leaf, by_name[leaf.name]) for leaf in before if leaf.name in by_name]


def _follow(calls: Sequence[_Call], found: ValueChanges) -> None:
    """Reports the first change in a run of calls. Each may feed the next, which inherits it."""
    rounded = flipped = False  # whether any earlier leaf, or an integer output, has differed
    fixed = ""  # a program that was wrong on the old side only, and so fed others wrong values
    moved: list[LeafChange] = []  # the first inputs to differ, which later calls may inherit
    for n, call in enumerate(calls):
        if call.new.status not in ("pass", "warn") and not call.outputs:
            why = f"they come after {call.old.id}, which did not pass"
            found.not_compared |= dict.fromkeys((later.old.id for later in calls[n:]), why)
            return
        if call.old.status == "fail" and not (call.outputs or call.unmatched):
            least = _GROSS if rounded else _SLIGHT  # only earlier rounding excuses a modest change
            if inputs := [x for x in _changed_inputs(call.inputs) if x.size > least and not fixed]:
                _report(call, inputs, inputs, calls[n + 1 :], found)
                return
            fixed = call.old.id
            continue
        follows_on = call.order <= n + 1  # every earlier call was kept
        if call.unmatched and not call.outputs and call.step > 1 and follows_on:
            words = f"it was called only {count(call.step - 1, 'time')}, and more often before"
            _report_whole(call.old.id, words, found)
            return
        if call.unmatched:
            why = f"{call.at}the new report lacks {some(call.unmatched, 3)}"
            found.not_compared.setdefault(call.old.id, why)
        inputs = _changed_inputs(call.inputs)
        outputs = _changes([pair for pair in call.outputs if pair[0].sketch or pair[1].sketch])
        moved = inputs or moved
        if not outputs and (unseen := _unseen(call, inputs)):
            why = f"{call.at}{unseen} repeats an argument, of which a report keeps no values"
            found.not_compared.setdefault(call.old.id, why)
        if outputs and not _count(outputs, call):
            why = f"{call.at}{outputs[0].leaf.name} {outputs[0].how}, which may be only noise"
            found.not_compared.setdefault(call.old.id, why)
        elif outputs:
            drift = max(
                (relative_gap(*pair) for pair in call.inputs if pair[0].sketch), default=0.0
            )
            drift = max([drift, *(each.size for each in moved)])
            if drift < _SLIGHT and max(each.size for each in outputs) > _AMPLIFICATION * drift:
                moved = []
            elif fixed and moved:
                why = f"it comes after {fixed}, which was wrong before"
                found.changed |= dict.fromkeys((later.old.id for later in calls[n:]), why)
                return
            elif moved and (
                drift < _SLIGHT or (rounded and _may_drift(moved, follows_on, flipped))
            ):
                why = f"from {call.old.id}{f', step {call.step},' * bool(call.step)} on, its "
                why += "inputs differ, which earlier rounding may explain"
                found.not_compared |= dict.fromkeys((later.old.id for later in calls[n:]), why)
                return
            _report(call, moved, outputs, calls[n + 1 :], found)
            return
        differing = [old for old, new in call.outputs if old.digest != new.digest]
        rounded |= bool(differing) or any(old.digest != new.digest for old, new in call.inputs)
        flipped |= not all(map(_is_inexact, differing))


def _may_drift(moved: Sequence[LeafChange], follows_on: bool, flipped: bool) -> bool:
    """Returns whether rounding could have moved these inputs so far, as through sampling."""
    if all(each.is_plain for each in moved):
        return False
    if flipped or not follows_on:
        return True
    are_settings = all(not each.leaf.shape and _is_inexact(each.leaf) for each in moved)
    return not are_settings and 4 * sum(each.size > _GROSS for each in moved) < len(moved)


def _is_inexact(leaf: KeptLeaf) -> bool:
    return "float" in leaf.dtype or "complex" in leaf.dtype


def _changes(pairs: Sequence[Pair]) -> list[LeafChange]:
    return [change for pair in pairs if (change := change_of(*pair))]


def _changed_inputs(pairs: Sequence[Pair]) -> list[LeafChange]:
    """The smallest inputs of a saved call share one digest, which any other input changes too."""
    smallest = [(old, new) for old, new in pairs if old.is_sealed and old.variety == "few"]
    others = [pair for pair in pairs if pair not in smallest]
    if any(old.digest != new.digest for old, new in others):
        # However little an integer has changed, it was not rounded.
        found = _changes(others)
        return [x if _is_inexact(x.leaf) else replace(x, size=max(x.size, _SLIGHT)) for x in found]
    changes = _changes(smallest)
    if len(changes) < 2:
        return changes
    names = some((each.leaf.name for each in changes[1:]), 3)
    return [replace(changes[0], how=f"or {names} differs, and a report keeps no values of them")]


def _unseen(call: _Call, inputs: Sequence[LeafChange]) -> str:
    """Names a result that may have changed unseen, as it repeats an argument on both sides."""
    repeating = (old for old, _ in call.outputs if not old.sketch)
    return next((each.name for each in repeating if inputs or not each.digest), "")


def _count(changes: Sequence[LeafChange], call: _Call) -> bool:
    """Returns whether the changes count. With guessed noise, a few leaves may be just noise."""
    plain = any(each.is_plain or each.leaf.measured or not each.leaf.shape for each in changes)
    return plain or 4 * len(changes) >= len(call.outputs)


def _report_whole(id_: str, words: str, found: ValueChanges) -> None:
    found.changed[id_] = words
    found.findings.append(finding("values-changed", f"{id_}: {words}", "warn", checks=(id_,)))


def _report(
    call: _Call,
    inputs: Sequence[LeafChange],
    outputs: Sequence[LeafChange],
    later: Sequence[_Call],
    found: ValueChanges,
) -> None:
    first, *others = outputs
    is_blind = any(not old.digest for old, _ in call.inputs)
    words = found.changed[call.old.id] = f"{call.at}{first.leaf.name} {first.how}"
    if inputs:
        why = f"its inputs changed: {inputs[0].leaf.name} {inputs[0].how}"
    elif is_blind:
        why = "its inputs are so small that a report keeps nothing of them"
    else:
        why = "its inputs did not change, so the computation did"
    lines = [why, *(f"{each.leaf.name} {each.how}" for each in others[:_SHOWN])]
    if more := others[_SHOWN:]:
        lines.append(f"also changed: {some(each.leaf.name for each in more)}")
    if not first.leaf.measured:
        lines.append("The program was not replayed, so its rounding noise is a guess.")
    ids = [call.old.id]
    for other in (each for each in later if each.old.id not in found.changed):
        if other.old.id not in ids and (changes := _changes(other.outputs)):
            ids.append(other.old.id)
            found.changed[ids[-1]] = f"{other.at}{changes[0].leaf.name} {changes[0].how}"
    lines += [f"later, {id_}: {found.changed[id_]}" for id_ in ids[1 : 1 + _SHOWN]]
    what = "its inputs" if inputs else "the computation" + " or its inputs" * is_blind
    summary = f"{call.old.id}: {words}; {what} changed"
    change = finding("values-changed", summary, "warn", evidence=tuple(lines), checks=tuple(ids))
    found.findings.append(_with_known_cause(change, call, bool(inputs) or is_blind))


def _with_known_cause(change: Finding, call: _Call, inputs_changed: bool) -> Finding:
    before, after = call.old.known.settings, call.new.known.settings
    may_be_the_rng = inputs_changed or call.old.known.draws_random_numbers
    old = {
        name: value
        for name, value in before.items()
        if after.get(name, value) != value
        and (may_be_the_rng or name not in (_THREEFRY, "JAX_DEFAULT_PRNG_IMPL"))
    }
    if not old:
        return change
    cure = Cure({n: v for n, v in old.items() if v}, False, tuple(n for n in old if not old[n]))
    advice = f"{some(old)} has another value, which can explain this. For the old one:"
    if old == {_THREEFRY: "0"}:
        advice = "From JAX 0.5, a key gives other random bits. For the old ones:"
    lines = [f"export {assignment(*each)}" for each in cure.env.items()]
    lines += [f"unset {name}" for name in cure.unset]
    summary = f"{change.summary}, as did {some(old)}"
    return replace(change, summary=summary, cure=cure, advice="\n".join([advice, *lines]))
