"""The report of jaxcomm explain: its verdict, and each cause with its lines and its place."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jaxcomm.core import causes, conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.mixed_gpus import ONE_CAPABILITY_PER_PROCESS
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Place, Report, Result
from jaxcomm.core.text import count, name_devices, some
from jaxcomm.core.verdict import is_allowed, settle
from jaxcomm.explain.clues import Clue, Clues
from jaxcomm.explain.reading import Scan
from jaxcomm.explain.root_cause import TIMEOUT, in_order, proved
from jaxcomm.explain.rules import BY_CAUSE

_GAPS_SHOWN = 10
_LINES_SHOWN = 3
_FIRST_COLLECTIVE_ADVICE = (
    "The ranks wait in their first collective. If all of them do, suspect peer-to-peer traffic: "
    "run the P2P check below, and try NCCL_P2P_DISABLE=1."
)


def explain(scan: Scan, seconds: float = 0.0, allow: tuple[str, ...] = ()) -> Report:
    clues, several = scan.clues, len(scan.lengths) > 1
    proofs = proved(clues)
    failed = {clue.file for seen in proofs.values() for clue in seen}
    results = tuple(
        Result(f"log.{name}", "fail" if name in failed else "pass", facts={"lines": length})
        for name, length in scan.lengths.items()
    )
    logs = tuple(result.id for result in results if result.status == "fail")
    roots, findings = list[Finding](), list[Finding]()
    for found in (_finding(cause, seen, clues, several) for cause, seen in proofs.items()):
        # An allowed cause must not hide another that does not follow from it.
        if all(is_allowed(root, allow) and not _follows(found, root) for root in roots):
            roots.append(replace(found, checks=logs))
        else:
            findings.append(_secondary(found, roots[-1]))
    warnings = [found for found in _warnings(clues, several) if found.cause not in proofs]
    gaps = [f"{gap}." for gap in (*(g[0].upper() + g[1:] for g in scan.unread), *scan.passed_over)]
    if len(gaps) > _GAPS_SHOWN:
        gaps[_GAPS_SHOWN:] = [f"And {len(gaps) - _GAPS_SHOWN:,} more files."]
    asked, findings = Invocation("explain", allow=allow), [*roots[::-1], *findings, *warnings]
    read = f"{count(sum(scan.lengths.values()), 'line')} of {count(len(scan.lengths), 'log')}"
    clean = f"no {'other ' * bool(roots)}failure shows in {read}"
    warned = sum(not is_allowed(found, allow) for found in warnings)
    return settle(
        conclusion.build(asked, Machine(), results, findings, gaps, seconds),
        f"the cause is {roots[-1].cause}, from {read}" if roots else "",
        f"{count(len(scan.unread), 'file')} could not be read; {clean}",
        clean + f", with {count(warned, 'warning')}" * bool(warned),
        parts=["error"] if scan.unread else [],
        needs_evidence=False,
    )


def _warnings(clues: Clues, several_files: bool) -> Iterator[Finding]:
    for cause, seen in clues.notices.items():
        yield replace(_finding(cause, seen[:1], clues, several_files), severity="warn")
    if seen := list(clues.bad_losses.values()):
        found = _finding("non-finite-loss", seen[:1], clues, several_files)
        yield replace(found, severity="warn", summary=f"for a time, {found.summary}")


def _finding(cause: str, seen: Sequence[Clue], clues: Clues, several_files: bool) -> Finding:
    ranks = clues.ranks_by_cause.get(cause, set()) | {c.rank for c in seen if c.rank is not None}
    hosts, gpus = (
        tuple(dict.fromkeys(filter(None, values)))
        for values in zip(*((c.host, c.gpu) for c in seen), strict=True)
    )
    place = Place(tuple(sorted(ranks)), hosts, gpus)
    # One line of each wording says more than three of the first.
    wordings = {re.sub(r"\d+", "", clue.text): clue for clue in reversed(seen)}
    shown = sorted(seen if len(seen) <= 2 else wordings.values(), key=in_order)[:_LINES_SHOWN]
    lines = [f"{f'{c.file}, ' * several_files}line {c.number}: {c.text}" for c in shown]
    summary = causes.of(cause).in_a_log or cause.replace("-", " ")
    suspects = _suspects(cause, ranks, clues)
    if where := _in_words(place):
        summary += f"; {'reported by' if cause in ('peer-died', TIMEOUT) else 'on'} {where}"
    if suspects:
        why = (
            "ended or fell silent" if set(suspects) <= clues.dead | clues.ended else "no such error"
        )
        lines.append(f"suspect: {_name_ranks(suspects)} ({why})")
    found = finding(cause, summary, evidence=tuple(lines), suspects=suspects, place=place)
    found = replace(found, advice=causes.of(cause).advice_for_a_log or found.advice)
    confirm = BY_CAUSE[cause].confirm if cause in BY_CAUSE else "jaxcomm check"
    if cause == TIMEOUT and _in_first_collective(seen, clues) and len(suspects) != 1:
        found = replace(found, advice=_FIRST_COLLECTIVE_ADVICE)
    if cause == "mixed-gpu-models":
        found = replace(found, advice="\n".join([found.advice, *_about_models(seen)]))
    return replace(found, rerun=confirm)


def _about_models(seen: Sequence[Clue]) -> Iterator[str]:
    """A log names only the GPUs that clashed, so it cannot give whole device masks."""
    text = "\n".join(clue.text for clue in seen)
    if "capability mismatch" in text:
        yield ONE_CAPABILITY_PER_PROCESS
    for device, model in sorted(set(re.findall(r'(CUDA:\d+) of type "([^"\n]+)', text))):
        yield f"# {device} is {model}"
    yield "On that node, jaxcomm inventory prints a CUDA_VISIBLE_DEVICES for each model."


def _suspects(cause: str, ranks: set[int], clues: Clues) -> tuple[int, ...]:
    if cause not in ("peer-died", TIMEOUT, "coordinator-unreachable"):
        return ()
    if cause == "peer-died" and (dead := clues.dead or clues.ended - ranks):
        return tuple(sorted(dead))
    everyone = clues.ranks | set(range(min(max(clues.world or 0, max(ranks, default=0)), 1 << 16)))
    return tuple(sorted(everyone - ranks)) if ranks else ()


def _in_first_collective(seen: Sequence[Clue], clues: Clues) -> bool:
    if clues.work:
        return all(work.sequence <= 1 for work in clues.work.values())
    return all(re.search("initialize clique|first call to collective", c.text) for c in seen)


def _follows(found: Finding, root: Finding) -> bool:
    rule = BY_CAUSE[found.cause]
    explained = root.cause in BY_CAUSE and found.cause in BY_CAUSE[root.cause].explains
    return bool(rule.vague or rule.follows_timeouts or rule.follows_errors or explained)


def _secondary(found: Finding, root: Finding) -> Finding:
    if _follows(found, root):
        found = replace(found, summary=f"a consequence: {found.summary}", consequence_of=root.cause)
    else:
        found = replace(found, summary=f"also seen: {found.summary}")
    quoted = tuple(line for line in found.evidence[:1] if not line.startswith("suspect"))
    return replace(found, severity="info", evidence=quoted, suspects=(), rerun=None)


def _name_ranks(ranks: Iterable[int]) -> str:
    noun, _, numbers = name_devices(ranks).replace("device", "rank").partition(" ")
    return f"{noun} {some(numbers.split(', '), 8)}"


def _in_words(place: Place) -> str:
    parts = [_name_ranks(place.ranks)] if place.ranks else []
    parts += [f"host {some(place.hosts, 3)}"] if place.hosts else []
    parts += [f"GPU {some(place.gpus, 4)}"] if place.gpus else []
    return ", ".join(parts)
