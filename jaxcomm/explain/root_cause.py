"""Ranks the causes that the clues in a job's logs prove: the root, then its consequences."""

import re
from collections.abc import Iterable

from jaxcomm.core import causes
from jaxcomm.explain.clues import Clue, Clues, Work
from jaxcomm.explain.rules import BY_CAUSE, RULES

TIMEOUT = "collective-timeout"
_SCHEDULER = ("node-unreachable", "job-preempted", "job-time-limit")
# An exception with one of these words comes from the libraries beneath the user's program.
_GPU_WORDS = (
    r"xla|jaxruntime|nccl|(?<!wrapper_)cuda(?!:\d|\.\w{1,12}Tensor)|cudnn|cublas|ptx|nvml|internal:"
    r"|check failed"
)
_NETWORK_WORDS = r"nccl|gloo|c10d|dist\w{0,20}error|socket|connect|timed? ?out|broken ?pipe"
_OF_A_LIBRARY = re.compile(f"(?i){_GPU_WORDS}|{_NETWORK_WORDS}")
# These only relay another exception, or the end of the job.
_SECOND_HAND = re.compile(
    r"ChildFailedError|ProcessRaised|ProcessExited|RayTaskError|CalledProcessError|SignalException"
    r"|KeyboardInterrupt|TrainingFailedError|ActorDied|RayActorError|DataLoader worker \(pid"
)
_OF_A_LAUNCHER = re.compile(r"ChildFailed|ProcessRaised|RayTaskError|failed \(exitcode: 1\)")
# In these, ranks rightly differ in the operation or in its size.
_UNEVEN = re.compile("SEND|RECV|COALESCED|ALLTOALL|SCATTER$|^GATHER")
# By cause: the words of a proof that other causes produce too, and those causes.
_SIDE_EFFECTS = {
    "gpu-lost": (re.compile("(?i)init_?adapter"), {"ecc-error", "gpu-needs-reset"}),
    "out-of-memory": (re.compile("more than 1EB"), {TIMEOUT, "collective-mismatch"}),
}


def proved(clues: Clues) -> dict[str, list[Clue]]:
    """Returns the lines that prove each cause, with the root cause first."""
    proofs = dict(clues.proofs)
    if clues.still_stuck:
        proofs[TIMEOUT] = sorted([*proofs.get(TIMEOUT, ()), *clues.still_stuck], key=in_order)
    if "coordinator-unreachable" in proofs and TIMEOUT in proofs:
        at_start = {(clue.file, clue.number) for clue in proofs["coordinator-unreachable"]}
        proofs[TIMEOUT] = [c for c in proofs[TIMEOUT] if (c.file, c.number) not in at_start]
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
    if unknown := _unknown(ranked[0] if ranked else None, proofs, errors, clues):
        cause = "unknown" if ranked else _last_resort(unknown, clues)
        proofs[cause] = unknown
        ranked.insert(0, cause)
    lasting = [clue for key, clue in clues.bad_losses.items() if key not in clues.recovered]
    if lasting and "non-finite-loss" not in ranked:
        proofs["non-finite-loss"] = lasting[:1]
        ranked.append("non-finite-loss")
    return {cause: proofs[cause] for cause in ranked}


def _unknown(
    root: str | None, proofs: dict[str, list[Clue]], errors: list[tuple[str, Clue]], clues: Clues
) -> list[Clue]:
    """Returns the first errors, if no known cause explains them."""
    if root is None:
        first = _first_error(errors, clues) if clues.exceptions or clues.failures else []
        lines = {(clue.file, clue.number): clue for clue in (*clues.complaints[:1], *first)}
        return sorted(lines.values(), key=in_order)
    if BY_CAUSE[root].follows_errors:
        return [clue for _, clue in errors if _precedes(clue, proofs[root][0])][:1]
    return []


def _last_resort(first_errors: list[Clue], clues: Clues) -> str:
    """Guesses the cause of an unknown error from the library that it comes from."""
    for clue in first_errors:
        words = clue.text.lower()
        # GPU and network errors surface in whatever code was running, so their frame says nothing.
        frame = "" if _OF_A_LIBRARY.search(words) else clues.raised_in.get(clue, "")
        for rule in RULES:
            if any(p in frame for p in rule.raised_in) or any(w in words for w in rule.mentions):
                return rule.cause
    return "unknown"


def _precedes(one: Clue, other: Clue) -> bool:
    return one.file == other.file and one.number < other.number


def _hinted(root: str | None, errors: list[tuple[str, Clue]], clues: Clues) -> str | None:
    """Returns a cause that has only hints, if it would explain the failure."""
    texts = [text for text, _ in errors[:1]] or [clue.text for clue in clues.failures]
    unexplained = "\n".join(texts) if root is None else ""
    for rule in (r for r in RULES if r.cause in clues.hints and r.cause not in clues.proofs):
        words = _NETWORK_WORDS if causes.of(rule.cause).of_the_network else _GPU_WORDS
        if root in rule.explains or re.search(words, unexplained, re.I):
            return rule.cause
        # A traceback that was cut short has no words to go by.
        if unexplained and not errors and _just_before(clues.hints[rule.cause], clues.failures[0]):
            return rule.cause
    return None


def _just_before(clues: list[Clue], other: Clue) -> bool:
    return any((clue.file, clue.number + 1) == (other.file, other.number) for clue in clues)


def _mixed_nccl_versions(clues: Clues) -> list[Clue]:
    """Older NCCL versions do not check for a mismatch: their first messages just differ in size."""
    cut = [clue for clue in clues.failures if "Message truncated" in clue.text]
    return [*clues.nccl_versions.values(), cut[0]] if cut and len(clues.nccl_versions) > 1 else []


def in_order(clue: Clue) -> int:
    return clue.order


def _first_error(errors: list[tuple[str, Clue]], clues: Clues) -> list[Clue]:
    """Returns the first error, preferring an exception to the line that opens its traceback."""
    telling = [clue for clue in clues.failures if "Traceback (most" not in clue.text]
    candidates = [*(clue for _, clue in errors), *telling]
    return [
        min(candidates or [clue for _, clue in clues.exceptions] or clues.failures, key=in_order)
    ]


def _application_errors(
    errors: list[tuple[str, Clue]], proofs: dict[str, list[Clue]], clues: Clues
) -> list[Clue]:
    """Returns the user's exceptions in a multi-rank job, unless that rank had already failed."""
    own = [clue for text, clue in errors if not _OF_A_LIBRARY.search(text)]
    waited = {"peer-died", TIMEOUT} & proofs.keys()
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
    """Returns whether a cause shows only after something that produces it, such as a timeout."""
    if cause in _SIDE_EFFECTS:
        words, others = _SIDE_EFFECTS[cause]
        return bool(others & proofs.keys()) and all(words.search(c.text) for c in proofs[cause])
    rule, first = BY_CAUSE[cause], proofs[cause][0]
    earlier = {other for other, seen in proofs.items() if _precedes(seen[0], first)}
    if rule.follows_errors and earlier - {"cpu-fallback"}:
        return True
    if (rule.follows_timeouts or cause == TIMEOUT) and earlier.intersection(_SCHEDULER):
        return True
    if not rule.follows_timeouts:
        return False
    # A rank that lost its heartbeat without timing out itself has died.
    if cause == "peer-died" and clues.silent - {clue.rank for clue in proofs.get(TIMEOUT, ())}:
        return False
    if cause == "collective-mismatch" and _mismatched(clues.work.values()):
        return False
    ends = proofs.get(TIMEOUT, [])
    # A rank that warns that it is stuck has not begun to tear anything down.
    ends = [clue for clue in ends if clue not in clues.stuck or cause == "peer-died"]
    if cause in ("network-interface", "coordinator-unreachable"):
        ends = ends + [
            c for c in proofs.get("peer-died", []) if c.order < proofs[cause][0].order - 2
        ]
    starts = {clue.file: clue.number for clue in sorted(ends, key=in_order, reverse=True)}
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
