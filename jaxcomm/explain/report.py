"""The report of jaxcomm explain: its verdict, and each cause with its lines and its place."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jaxcomm.core import causes, conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.mixed_gpus import ONE_CAPABILITY_PER_PROCESS
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Finding, Place, Report, Result, Verdict
from jaxcomm.core.text import count, name_devices, some
from jaxcomm.explain.clues import Clue, Clues
from jaxcomm.explain.files import Scan
from jaxcomm.explain.root_cause import TIMEOUT, in_order, proved
from jaxcomm.explain.rules import BY_CAUSE

_GAPS_SHOWN = 10
_LINES_SHOWN = 3
_FIRST_COLLECTIVE_ADVICE = (
    "The ranks wait in their first collective. If all of them do, suspect peer-to-peer traffic: "
    "run the P2P check below, and try NCCL_P2P_DISABLE=1."
)


def explain(scan: Scan, seconds: float = 0.0) -> Report:
    clues, several = scan.clues, len(scan.lengths) > 1
    proofs = proved(clues)
    findings = [_finding(cause, seen, clues, several) for cause, seen in proofs.items()]
    findings[1:] = [_secondary(found, findings[0]) for found in findings[1:]]
    findings += [found for found in _warnings(clues, several) if found.cause not in proofs]
    failed = {clue.file for seen in proofs.values() for clue in seen}
    results = tuple(
        Result(f"log.{name}", "fail" if name in failed else "pass", facts={"lines": length})
        for name, length in scan.lengths.items()
    )
    gaps = [f"{gap}." for gap in (*(g[0].upper() + g[1:] for g in scan.unread), *scan.passed_over)]
    if len(gaps) > _GAPS_SHOWN:
        gaps[_GAPS_SHOWN:] = [f"And {len(gaps) - _GAPS_SHOWN:,} more files."]
    verdict, summary = _verdict(findings, scan)
    asked = Invocation("explain")
    return conclusion.build(asked, Machine(), verdict, summary, results, findings, gaps, seconds)


def _verdict(findings: Sequence[Finding], scan: Scan) -> tuple[Verdict, str]:
    read = f"{count(sum(scan.lengths.values()), 'line')} of {count(len(scan.lengths), 'log')}"
    if findings and findings[0].severity == "fail":
        return "fail", f"the cause is {findings[0].cause}, from {read}"
    if scan.unread:
        return (
            "error",
            f"{count(len(scan.unread), 'file')} could not be read; no failure shows in {read}",
        )
    if findings:
        return "warn", f"no failure shows in {read}, with {count(len(findings), 'warning')}"
    return "pass", f"no failure shows in {read}"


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


def _secondary(found: Finding, root: Finding) -> Finding:
    rule = BY_CAUSE[found.cause]
    explained = root.cause in BY_CAUSE and found.cause in BY_CAUSE[root.cause].explains
    if rule.vague or rule.follows_timeouts or rule.follows_errors or explained:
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
