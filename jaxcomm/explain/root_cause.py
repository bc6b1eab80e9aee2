"""The root cause among the clues in a job's logs, and its consequences."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jaxcomm.core import causes, conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.machine import Machine
from jaxcomm.core.mixed_gpus import ONE_CAPABILITY_PER_PROCESS
from jaxcomm.core.report import Finding, Place, Report, Result, Verdict
from jaxcomm.core.text import count, name_devices, some
from jaxcomm.explain.clues import Clue, Clues, Work
from jaxcomm.explain.rules import BY_CAUSE, RULES

_TIMEOUT = "collective-timeout"
_LINES_SHOWN = 3
_FIRST_COLLECTIVE_ADVICE = (
    "The ranks wait in their first collective. If all of them do, suspect peer-to-peer traffic: "
    "run the P2P check below, and try NCCL_P2P_DISABLE=1."
)
_TIME_LIMIT_ADVICE = (
    "The job ran out of time. If its output had stopped long before, it hung: next time, take "
    "every rank's stack (py-spy dump) while it hangs, and test the links."
)
# An exception that holds one of these comes from the stack beneath the user's program.
_GPU_WORDS = (
    r"xla|jaxruntime|nccl|(?<!wrapper_)cuda(?!:\d|\.\w{1,12}Tensor)|cudnn|cublas|ptx|nvml|internal:"
)
_NETWORK_WORDS = r"nccl|gloo|c10d|dist\w{0,20}error|socket|connect|timed? ?out|broken ?pipe"
_OF_A_LIBRARY = re.compile(f"(?i){_GPU_WORDS}|{_NETWORK_WORDS}")
# These only pass on the news of another exception, or of the job's end.
_SECOND_HAND = re.compile(
    r"ChildFailedError|ProcessRaised|ProcessExited|RayTaskError|CalledProcessError|SignalException"
    r"|KeyboardInterrupt|TrainingFailedError|ActorDied|RayActorError|DataLoader worker \(pid"
)
_OF_A_LAUNCHER = re.compile(r"ChildFailed|ProcessRaised|RayTaskError|failed \(exitcode: 1\)")
# In these, ranks rightly differ in the operation or in its size.
_UNEVEN = re.compile("SEND|RECV|COALESCED|ALLTOALL|SCATTER$|^GATHER")


def explain(
    clues: Clues, lengths: dict[str, int], gaps: Sequence[str] = (), seconds: float = 0.0
) -> Report:
    """`lengths` has the number of lines of each log, and `gaps` what could not be read."""
    proved = _proved(clues)
    findings = [_finding(cause, seen, clues, len(lengths) > 1) for cause, seen in proved.items()]
    if findings:
        findings[1:] = [_secondary(found, findings[0]) for found in findings[1:]]
    failed = {clue.file for seen in proved.values() for clue in seen}
    results = tuple(
        Result(f"log.{name}", "fail" if name in failed else "pass", facts={"lines": length})
        for name, length in lengths.items()
    )
    read = f"{count(sum(lengths.values()), 'line')} of {count(len(lengths), 'log')}"
    verdict: Verdict = "fail" if findings else "pass"
    summary = f"the cause is {findings[0].cause}, from" if findings else "no failure shows in"
    asked = Invocation("explain")
    return conclusion.build(
        asked, Machine(), verdict, f"{summary} {read}", results, findings, gaps, seconds
    )


def _proved(clues: Clues) -> dict[str, list[Clue]]:
    """The lines that prove each cause, with the root cause first."""
    proofs = dict(clues.proofs)
    if clues.still_stuck:
        proofs[_TIMEOUT] = sorted([*proofs.get(_TIMEOUT, ()), *clues.still_stuck], key=_order)
    if "coordinator-unreachable" in proofs and _TIMEOUT in proofs:
        at_start = {(clue.file, clue.number) for clue in proofs["coordinator-unreachable"]}
        proofs[_TIMEOUT] = [c for c in proofs[_TIMEOUT] if (c.file, c.number) not in at_start]
    if mismatched := _mismatched(clues.work.values()):
        proofs["collective-mismatch"] = mismatched
    if mixed := _mixed_nccl_versions(clues):
        proofs.setdefault("nccl-version-mismatch", mixed)
    proofs = {cause: seen for cause, seen in proofs.items() if seen}
    errors = [(text, clue) for text, clue in clues.exceptions if not _SECOND_HAND.search(text)]
    if own := _application_errors(errors, proofs, clues):
        proofs["application-error"] = own
    ranked = [rule.cause for rule in RULES if rule.cause in proofs]
    ranked.sort(key=lambda cause: _is_aftermath(cause, proofs, clues))
    if hinted := _hinted(ranked[0] if ranked else None, errors, clues):
        proofs[hinted] = clues.hints[hinted][:2] + ([] if ranked else _first_error(errors, clues))
        ranked.insert(0, hinted)
    if not ranked and (clues.exceptions or clues.failures):
        return {"unknown": _first_error(errors, clues)}
    return {cause: proofs[cause] for cause in ranked}


def _hinted(root: str | None, errors: list[tuple[str, Clue]], clues: Clues) -> str | None:
    """A cause that is only hinted at, where it would explain the failure."""
    unexplained = errors[0][0] if root is None and errors else ""
    for rule in (r for r in RULES if r.cause in clues.hints and r.cause not in clues.proofs):
        words = _NETWORK_WORDS if causes.of(rule.cause).of_the_network else _GPU_WORDS
        if root in rule.explains or re.search(words, unexplained, re.I):
            return rule.cause
    return None


def _mixed_nccl_versions(clues: Clues) -> list[Clue]:
    """Older versions do not check each other: their first messages just differ in size."""
    cut = [clue for clue in clues.failures if "Message truncated" in clue.text]
    return [*clues.nccl_versions.values(), cut[0]] if cut and len(clues.nccl_versions) > 1 else []


def _order(clue: Clue) -> int:
    return clue.order


def _first_error(errors: list[tuple[str, Clue]], clues: Clues) -> list[Clue]:
    """An exception says more than the line that opens its traceback."""
    telling = [clue for clue in clues.failures if "Traceback (most" not in clue.text]
    candidates = [*(clue for _, clue in errors), *telling]
    return [min(candidates or [clue for _, clue in clues.exceptions] or clues.failures, key=_order)]


def _application_errors(
    errors: list[tuple[str, Clue]], proofs: dict[str, list[Clue]], clues: Clues
) -> list[Clue]:
    """Only in a job of several ranks, and only where no rank had failed before in its log."""
    own = [clue for text, clue in errors if not _OF_A_LIBRARY.search(text)]
    waited = {"peer-died", _TIMEOUT} & proofs.keys()
    news = [*(text for text, _ in clues.exceptions), *(clue.text for clue in clues.failures)]
    launched = any(map(_OF_A_LAUNCHER.search, news))
    earlier = [seen[0] for cause, seen in proofs.items() if cause != "cpu-fallback"]
    earlier += [clue for text, clue in errors if _OF_A_LIBRARY.search(text)]
    return [
        clue
        for clue in own
        if (waited or launched or clue.rank is not None)
        and not any(
            other.file == clue.file and other.order < clue.order and other.rank == clue.rank
            for other in earlier
        )
    ]


def _is_aftermath(cause: str, proofs: dict[str, list[Clue]], clues: Clues) -> bool:
    """Whether it shows only after a time-out, or a peer's end, in the same log."""
    if not BY_CAUSE[cause].follows_timeouts:
        return False
    # A rank that lost its heartbeat without timing out itself has died.
    if cause == "peer-died" and clues.silent - {clue.rank for clue in proofs.get(_TIMEOUT, ())}:
        return False
    if cause == "collective-mismatch" and _mismatched(clues.work.values()):
        return False
    ends = proofs.get(_TIMEOUT, [])
    # A rank that warns that it is stuck has not begun to tear anything down.
    ends = [clue for clue in ends if clue not in clues.stuck or cause == "peer-died"]
    if cause in ("network-interface", "coordinator-unreachable"):
        ends = ends + [
            c for c in proofs.get("peer-died", []) if c.order < proofs[cause][0].order - 2
        ]
    starts = {clue.file: clue.number for clue in sorted(ends, key=_order, reverse=True)}
    if cause == "peer-died" and ends and not any(clue.file in starts for clue in proofs[cause]):
        return not clues.dead  # the ranks that timed out ended, and the others noticed
    return all(clue.number > starts.get(clue.file, clue.number) for clue in proofs[cause])


def _mismatched(work: Iterable[Work]) -> list[Clue]:
    first: dict[tuple[int, int], Work] = {}
    for each in (each for each in work if not _UNEVEN.search(each.operation)):
        other = first.setdefault((each.group, each.sequence), each)
        if other.operation != each.operation or (
            other.size and each.size and other.size != each.size
        ):
            return [other.clue, each.clue]
    return []


def _finding(cause: str, seen: Sequence[Clue], clues: Clues, several_files: bool) -> Finding:
    ranks = clues.ranks_by_cause.get(cause, set()) | {c.rank for c in seen if c.rank is not None}
    hosts, gpus = (
        tuple(dict.fromkeys(filter(None, values)))
        for values in zip(*((c.host, c.gpu) for c in seen), strict=True)
    )
    place = Place(tuple(sorted(ranks)), hosts, gpus)
    # One line of each wording says more than three of the first.
    wordings = {re.sub(r"\d+", "", clue.text): clue for clue in reversed(seen)}
    shown = sorted(seen if len(seen) <= 2 else wordings.values(), key=_order)[:_LINES_SHOWN]
    lines = [f"{f'{c.file}, ' * several_files}line {c.number}: {c.text}" for c in shown]
    summary = causes.of(cause).in_a_log or cause.replace("-", " ")
    suspects = _suspects(cause, ranks, clues)
    if where := _in_words(place):
        summary += f"; {'reported by' if cause in ('peer-died', _TIMEOUT) else 'on'} {where}"
    if suspects:
        why = (
            "ended or fell silent" if set(suspects) <= clues.dead | clues.ended else "no such error"
        )
        lines.append(f"suspect: {_name_ranks(suspects)} ({why})")
    found = finding(cause, summary, evidence=tuple(lines), suspects=suspects, place=place)
    confirm = BY_CAUSE[cause].confirm if cause in BY_CAUSE else "jaxcomm check"
    if cause == _TIMEOUT and _in_first_collective(seen, clues) and len(suspects) != 1:
        found = replace(found, advice=_FIRST_COLLECTIVE_ADVICE)
    if cause == "mixed-gpu-models":
        found = replace(found, advice="\n".join([found.advice, *_about_models(seen)]))
    if cause == "unknown" and "DUE TO TIME LIMIT" in seen[0].text:
        found = replace(found, advice=_TIME_LIMIT_ADVICE)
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
    if cause not in ("peer-died", _TIMEOUT, "coordinator-unreachable"):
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
    if rule.vague or rule.follows_timeouts or found.cause in BY_CAUSE[root.cause].explains:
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
