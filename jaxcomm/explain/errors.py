"""Recognises the exceptions and failures in a log that no rule knows."""

import re
from collections import Counter

_MOST_SPEAKERS = 1024
_TRACEBACK = "Traceback (most recent call last)"
_MODULES = r"(?:[A-Za-z_]\w{0,60}\.){0,12}"
_TYPE = _MODULES + r"(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt)(?:\(\w{1,60}\))?"
# After pytest's E, or the marks of Markdown and of exception groups.
_EXCEPTION = re.compile(rf"(?:E {{1,40}}|[`*|!\u2502-][`*|! ]{{0,8}})?{_TYPE}(?::(?!:)|$)")
_INNER_EXCEPTION = re.compile(rf"(?<![\w.]){_TYPE}: \S")
_ANY_TYPE = re.compile(rf"(?!SystemExit){_MODULES}[A-Z]\w{{0,60}}(?:: |$)")
_FAILURE = re.compile(
    r"F(?:\d{4} \d\d:| \S+:\d+\])|(?:Killed|Aborted|Bus error|Terminated)(?:\s*$|:| \(|  )|FAILED\b"
    r"|(?:ERROR|FATAL|CRITICAL|error|fatal)(?:: | - )(?!root:|absl:|pip|ld\.so|\d{4}|\d+\.\d)"
    r"|(?:INTERNAL|UNKNOWN|UNAVAILABLE|UNIMPLEMENTED|INVALID_ARGUMENT|DEADLINE_EXCEEDED|NOT_FOUND"
    r"|FAILED_PRECONDITION): "
)
_BAD_EXIT = re.compile(
    r"(?i)\bexit(?:s|ed|ing)?(?: with)?(?: (?:exit|return|status))? ?(?:code|status)[ :=]+-?[1-9]"
    r"|: line \d+: +\d+ (?:Killed|Aborted|Bus error)|\] ?Killed$|^=+ [1-9]\d* failed\b"
)
# Before version 2.3, NCCL's warnings did not name it.
_NCCL_WARNING = re.compile(r"NCCL (?:WARN|ATTN)|:\d+ \[\d+\] \S{1,80}:\d+ WARN ")
# XLA's and absl's lines, which may follow a progress bar; Python's logging; and DCGM's results.
_ERROR_LEVEL = re.compile(
    r"(?<![^\s\[\]:])[EF](?:\d{3,4} \d\d:\d\d:| [\w/.+~-]{1,200}\.(?:cc|h|cpp):\d+\])"
    r"|^(?:ERROR|CRITICAL):(?:[a-z_][\w.]{0,80}|\d{4}-[^a-z]{1,30}[\w.]{1,80}):"
    r"|^(?:\| |- (?:[\w.]{1,60} - )?|(?:\[[^\]]{1,60}\] ?){0,2}\[)?(?:ERROR|CRITICAL|FATAL)[] ]"
    r"|^\s*\|[^|]{0,60}\|\s*(?:GPU ?\d+: )?Fail\b|\"status\" ?: \"(?:Fail|FAIL)\""
)
# In a line with one of these, an exception counts at any position.
_SEVERE = re.compile(
    r"\b(?:ERROR|CRITICAL|FATAL|\w{0,40}StackTrace\w{0,40}|(?:Xla|Jax)RuntimeError)\b"
)
_MILD = re.compile(
    r"\b(?:(?:WARNING|WARN|INFO|DEBUG|[WIV]\d{4} \d\d:\d\d)\b"
    r"|[WI] \S{1,200}:\d+\]|\w{0,40}Warning:)"
)
# A program may catch XLA's error, and print it in words of its own.
_QUOTED_STATUS = re.compile(
    r"\b(?:INTERNAL|INVALID_ARGUMENT|FAILED_PRECONDITION|DATA_LOSS|UNAVAILABLE|DEADLINE_EXCEEDED"
    r"|UNIMPLEMENTED|ABORTED|(?i:(?:xla|jax)runtimeerror)): ?[A-Za-z]"
)


def is_failure(message: str, excused: bool) -> bool:
    if _NCCL_WARNING.search(message):
        return not excused
    return bool(_FAILURE.match(message) or _BAD_EXIT.search(message))


def is_at_error_level(message: str) -> bool:
    status = _QUOTED_STATUS.search(message)
    return bool(_ERROR_LEVEL.search(message) or (status and not _MILD.search(message)))


def has_unusual_type(ending: str) -> bool:
    """Returns whether a traceback ends in a type like `queue.Empty`, not named as an error."""
    return bool(_ANY_TYPE.match(ending)) and not _EXCEPTION.match(ending)


class Tracebacks:
    """Tracks each writer's tracebacks: Python ignores some, and unknown prefixes hide others."""

    def __init__(self) -> None:
        self.steps = 0  # grows with each line that belongs to a traceback
        self._ignored_openings: Counter[str] = Counter()
        self._ignored_ends: Counter[str] = Counter()
        self._open: set[str] = set()

    def opens(self, speaker: str, message: str) -> bool:
        """Returns whether a traceback starts here, even after a progress bar, and isn't ignored."""
        if "Exception ignored" in message and len(self._ignored_ends) < _MOST_SPEAKERS:
            self._ignored_openings[speaker] += 1
            self._ignored_ends[speaker] += 1
            self.steps += 1
        before, found, _ = message.partition(_TRACEBACK)
        if not found or _MILD.search(before):
            return False
        self.steps += 1
        if _take(self._ignored_openings, speaker):
            return False
        self._ignored_ends.pop(speaker, None)
        if len(self._open) < _MOST_SPEAKERS:
            self._open.add(speaker)
        return True

    def exception(self, speaker: str, message: str) -> str | None:
        """Returns the type and message of an exception in this line, unless it is ignored."""
        message = message.strip()
        found = _EXCEPTION.match(message)
        if not found and (speaker in self._open or _SEVERE.search(message)):
            found = _INNER_EXCEPTION.search(message)
        if not found or _MILD.search(message, 0, found.start()):
            return None
        return message[found.start() :] if self.ends(speaker) else None

    def ends(self, speaker: str) -> bool:
        """Closes the writer's traceback, and returns False if Python had ignored it."""
        self.steps += 1
        self._open.discard(speaker)
        if self._ignored_openings[speaker] >= self._ignored_ends[speaker]:
            _take(self._ignored_openings, speaker)  # it came without a traceback
        return not _take(self._ignored_ends, speaker)


def _take(counts: Counter[str], key: str) -> bool:
    left = counts.pop(key, 0)
    if left > 1:
        counts[key] = left - 1
    return left > 0
