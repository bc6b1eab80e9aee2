"""What the lines of logs say: clues to causes, errors, and what each rank was doing."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from jaxcomm.core import xids
from jaxcomm.core.redaction import excerpt
from jaxcomm.explain import errors, lines, losses, vocabulary
from jaxcomm.explain.lines import LogLine
from jaxcomm.explain.phrases import squash, unsquashed_place
from jaxcomm.explain.vocabulary import Kind

_KEPT_OF_EACH = 64
_MOST_RANKS = 1 << 16
_QUOTED = 400
_END = 1 << 30
_LINES_AHEAD, _MOST_LOOKS_AHEAD = 400, 256
_WRAPPED_WIDTHS = range(8, 260)
# How a new message starts.
_OPENING = re.compile(
    r"\s*$|\S{1,80}:\d+:\d+ \[\d|\[?[IWEF](?:\d{3,4} \d\d:| \S+:\d+\])"
    r"|(?:INFO|WARNING|ERROR)\b|Traceback \(|\s*File \"|[\w.]{0,200}(?:Error|Exception): |NVRM: "
)
_XID = re.compile(r"\bXid(?:(?: \([^)]{0,40}\))?:? |=)(\d{1,3})\b")
_EARLIER_XID = re.compile(r"caused by previous Xid (\d{1,3})\b")
# A row of nccl-tests with a count in one of its two "#wrong" columns.
_WRONG_ROW = re.compile(
    r" *\d+ +\d+ +\w+ +[a-z]+ +-?\d+(?:(?: +[\d.]+){3} +0)?(?: +[\d.]+){3} +[1-9]\d*(?: |$)"
)
# XLA prints this when cuDNN cannot start. Under 100 MB free is too little for cuDNN.
_NEARLY_FULL = re.compile(r"Memory usage: \d{1,8} bytes free")
_FRAME = re.compile(r'\s*File "[^"]*", line \d')
# This also matches a frame as IPython prints it.
_FRAME_PATH = re.compile(r'\s*File "?([^\s"]+?)(?:", line |:)\d|(/\S+\.py|<ipython\S+|Cell) [iI]n')
_LINE_OF_CODE = re.compile(r"-*> \d+ | +[A-Za-z_]")
_FRAMED_SOURCE = re.compile(r"│ [ ❱] +\d+ ")
_NCCL_VERSION = re.compile(r"NCCL version (\d{1,3}\.\d{1,3}\.\d{1,3})")
_GLOBAL_AND_GROUP_RANK = re.compile(r"\[rank(\d{1,7})\]:.{0,200}?Rank (\d{1,7})\]")
_WORK = re.compile(r"SeqNum=(\d{1,18}), ?OpType=(\w{1,40})(?:, ?NumelIn=(\d{1,18}))?")
_WORLD = re.compile(r"\b(?:nranks|nRanks|world_size) ?[= ] ?(\d{1,5})\b")
_SILENT = re.compile(r"(?:task:|Task )(\d{1,7}) heartbeat")
_LISTED_TASK = re.compile(r"\s*/job:\w{1,40}/replica:\d{1,7}/task:(\d{1,7})\s*$")
_DEAD = re.compile(
    r"(?:task:|Task )(\d{1,7}) heartbeat timeout|Process (\d{1,7}) exit with status code 137"
    r"|task (\d{1,7}): Killed|process rank (\d{1,7}) .{0,120}signal 9"
)


class Clue(NamedTuple):
    """A line of a log that a rule has matched, and who wrote it."""

    file: str
    number: int
    text: str
    rank: int | None
    host: str | None
    gpu: str | None
    order: int  # among all clues of all files


class Work(NamedTuple):
    """The collective in which a rank timed out."""

    sequence: int
    operation: str
    size: str | None
    group: int  # global rank minus rank in the group; if it differs, the group may differ
    clue: Clue


class Clues:
    """The clues found so far. Their size is bounded, however long the logs are."""

    def __init__(self) -> None:
        self.proofs: dict[str, list[Clue]] = {}
        self.hints: dict[str, list[Clue]] = {}
        self.notices: dict[str, list[Clue]] = {}
        self.exceptions: list[tuple[str, Clue]] = []  # with their type and message
        self.raised_in: dict[Clue, str] = {}  # the last frame of an exception or a traceback
        self.failures: list[Clue] = []
        self.complaints: list[Clue] = []  # logged as errors, and not known to be harmless
        self.bad_losses: dict[tuple[str, bytes], Clue] = {}  # the first, by file and name
        self.recovered: set[tuple[str, bytes]] = set()  # those whose last value is finite
        self.stuck: list[Clue] = []
        self.work: dict[tuple[int, int], Work] = {}  # by rank and sequence number
        self.ranks: set[int] = set()
        self.ranks_by_cause: dict[str, set[int]] = {}
        self.dead: set[int] = set()
        self.silent: set[int] = set()  # whose heartbeat stopped
        self.ended: set[int] = set()  # ended by a signal, which also happens to victims
        self.world: int | None = None
        self.nccl_versions: dict[str, Clue] = {}
        self.file = ""
        self._last_read = 0
        self._counts: Counter[str] = Counter()
        self._tracebacks = errors.Tracebacks()

    def begin(self, file: str) -> None:
        self.file, self._last_read, self._tracebacks = file, 0, errors.Tracebacks()

    @property
    def still_stuck(self) -> list[Clue]:
        left = self._counts["stuck"] - self._counts["unstuck"]
        return self.stuck[-left:] if left > 0 else []

    def read(self, block: list[bytes], position: int, number: int) -> bool:
        """Reads a line in its context. Returns whether it gave a clue or was in a traceback."""
        line, said = _parsed(block[position]), self._said
        if line.rank is not None and len(self.ranks) < _MOST_RANKS:
            self.ranks.add(line.rank)
        passed_over, self._last_read = number != self._last_read + 1, number
        if _is_source_code(block, position, line):
            # A paste may have lost both ends of its traceback.
            if not self._tracebacks.steps and line.message.lstrip().startswith("raise "):
                self._note_complaint(line, number, b"")
            return False
        before, own, after = _with_neighbours(block, position, line)
        text, start, found = before + own + after, len(before), {}
        # A phrase may start on an earlier line, which counts here if it was passed over.
        earliest = 0 if passed_over else start
        for kind, cause, at in vocabulary.found_in(text, earliest, start + len(own)):
            found[kind, cause] = max(at - start, 0)
        found.update(dict.fromkeys(_told_by_form(line), 0))
        for (kind, cause), where in found.items():
            if kind not in ("harmless", "failure"):
                self._note(kind, cause, self._clue(line, number, where))
        if ("proof", "crash") in found:
            self._note_ended(line)
        if any(kind == "proof" for kind, _ in found):
            self._note_ranks(line, number, "".join(_continuations(block, position, line)))
            self._note_silent(block, position, line)
        else:
            known = len(self.exceptions)
            if self._note_errors(line, number, {kind for kind, _ in found}):
                self._note_unusual_ending(number, self._ahead(block, position, line))
            elif len(self.exceptions) > known:
                self.raised_in[self.exceptions[-1][1]] = _last_frame(block, position, line)
        explained = any(kind != "harmless" for kind, _ in found)
        if not explained and errors.is_at_error_level(line.message):
            self._note_complaint(line, number, own + after)
        if world := "rank" in line.message.lower() and _WORLD.search(line.message):
            self.world = max(self.world or 0, int(world[1]))
        if (version := _NCCL_VERSION.search(line.message)) and len(self.nccl_versions) < 2:
            self.nccl_versions.setdefault(version[1], self._clue(line, number))
        return self._said > said

    def skim(self, block: bytes, lines_before: int) -> None:
        """Tracks the printed losses. The filter skips their lines, which differ only in numbers."""
        for name, at in losses.first_bad(block).items():
            if (self.file, name) not in self.bad_losses and len(self.bad_losses) < _KEPT_OF_EACH:
                line = _parsed(losses.line_at(block, at))
                number = lines_before + block.count(b"\n", 0, at) + 1
                self.bad_losses[self.file, name] = self._clue(line, number, _END)
        if any(file == self.file for file, _ in self.bad_losses):
            for name, finite in losses.last_values(block).items():
                if (self.file, name) in self.bad_losses:
                    (self.recovered.add if finite else self.recovered.discard)((self.file, name))

    @property
    def _said(self) -> int:
        return self._counts["clues"] + self._tracebacks.steps

    def _clue(self, line: LogLine, number: int, where: int = 0) -> Clue:
        """Makes a clue. A long line is quoted around `where`, an offset in its squashed message."""
        self._counts["clues"] += 1
        at = len(line.text) - len(line.message) + unsquashed_place(line.message, where)
        start = 0 if at < _QUOTED * 0.6 else max(min(at - 120, len(line.text) - _QUOTED), 0)
        cut = "..." if start + _QUOTED < len(line.text) else ""
        # An uncut line is redacted later, with the report.
        quoted = excerpt(line.text, start, start + _QUOTED) if start or cut else line.text
        text = ("..." if start else "") + quoted.strip() + cut
        return Clue(self.file, number, text, *line.whereabouts(), self._counts["clues"])

    def _note(self, kind: Kind, cause: str, clue: Clue) -> None:
        self._counts[kind] += 1
        if kind == "stuck":
            self.stuck = [*self.stuck[-_KEPT_OF_EACH:], clue]
        elif kind != "unstuck":
            kept = {"proof": self.proofs, "hint": self.hints, "notice": self.notices}[kind]
            _keep(kept.setdefault(cause, []), clue)
            ranks = self.ranks_by_cause.setdefault(cause, set())
            if kind == "proof" and clue.rank is not None and len(ranks) < _MOST_RANKS:
                ranks.add(clue.rank)

    def _note_complaint(self, line: LogLine, number: int, text: bytes) -> None:
        if len(self.complaints) < _KEPT_OF_EACH and not vocabulary.is_harmless_error(text):
            self.complaints.append(self._clue(line, number))

    def _note_ranks(self, line: LogLine, number: int, following: str) -> None:
        self._tracebacks.exception(line.speaker, line.message)  # a known error ends one too
        if (dead := _DEAD.search(line.message)) and len(self.dead) < _MOST_RANKS:
            self.dead.add(int(next(filter(None, dead.groups()))))
        if (work := _WORK.search(line.message + following)) and len(self.work) < _MOST_RANKS:
            clue = self._clue(line, number)
            if clue.rank is not None:
                both = _GLOBAL_AND_GROUP_RANK.search(line.text)
                group = int(both[1]) - int(both[2]) if both else 0
                entry = Work(int(work[1]), work[2], work[3], group, clue)
                self.work.setdefault((clue.rank, entry.sequence), entry)

    def _ahead(
        self, block: list[bytes], position: int, line: LogLine
    ) -> Iterator[tuple[int, LogLine]]:
        """Yields the same writer's next lines, which the filter may skip, with their distances."""
        self._counts["looks ahead"] += 1
        if self._counts["looks ahead"] <= _MOST_LOOKS_AHEAD:
            following = block[position + 1 : position + _LINES_AHEAD]
            for distance, other in enumerate((_parsed(raw[:4000]) for raw in following), 1):
                if other.speaker == line.speaker:
                    yield distance, other

    def _note_silent(self, block: list[bytes], position: int, line: LogLine) -> None:
        if len(self.silent) >= _MOST_RANKS:
            return
        self.silent.update(map(int, _SILENT.findall(line.message)))
        if "stopped sending heartbeats" not in line.message:
            return
        for _, other in self._ahead(block, position, line):
            if not (task := _LISTED_TASK.match(other.message)):
                break
            self.silent.add(int(task[1]))
            self.dead.add(int(task[1]))

    def _note_unusual_ending(self, number: int, ahead: Iterator[tuple[int, LogLine]]) -> None:
        opening = next((clue for clue in self.failures[-1:] if clue.number == number), None)
        for frames, (distance, line) in enumerate(ahead):
            # The traceback may be cut off before its exception.
            if opening and (frame := _FRAME_PATH.match(line.message)):
                self.raised_in[opening] = frame[1] or frame[2]
            if not line.message.startswith(" "):
                ending = line.message.strip()
                if frames and errors.has_unusual_type(ending) and not _is_known(ending):
                    self._note_exception(ending, line, number + distance)
                return

    def _note_exception(self, exception: str, line: LogLine, number: int) -> None:
        if len(self.exceptions) < _KEPT_OF_EACH:
            self.exceptions.append((exception[:2000], self._clue(line, number)))

    def _note_errors(self, line: LogLine, number: int, kinds: set[Kind]) -> bool:
        """Returns whether the line ends by opening a traceback."""
        excused, said, opens = "harmless" in kinds or "hint" in kinds, self._said, False
        for part in lines.segments(line):
            opens = self._tracebacks.opens(part.speaker, part.message)
            if exception := self._tracebacks.exception(part.speaker, part.message):
                self._note_exception(exception, part, number)
            elif opens or errors.is_failure(part.message, excused):
                self._note_failure(part, number)
        if "failure" in kinds and self._said == said:
            self._note_failure(line, number)
        return opens

    def _note_failure(self, line: LogLine, number: int) -> None:
        _keep(self.failures, self._clue(line, number))
        self._note_ended(line)

    def _note_ended(self, line: LogLine) -> None:
        if len(self.dead) + len(self.ended) >= _MOST_RANKS:
            return
        if dead := _DEAD.search(line.message):
            self.dead.add(int(next(filter(None, dead.groups()))))
        elif line.message.startswith(("Killed", "Fatal Python error")) and line.rank is not None:
            self.ended.add(line.rank)


def _told_by_form(line: LogLine) -> Iterator[tuple[Kind, str]]:
    """Yields the clues that no phrase can match, as they depend on a number or the whole line."""
    if (xid := _XID.search(line.message)) and re.search("NVRM|XidCriticalError", line.text):
        yield from _told_by_xid(int((_EARLIER_XID.search(line.message) or xid)[1]), line.text)
    elif _WRONG_ROW.match(line.message):
        yield "proof", "wrong-result"
    elif _NEARLY_FULL.search(line.message):
        yield "proof", "out-of-memory"
    elif line.message.strip() == "MemoryError":
        yield "proof", "host-out-of-memory"


def _told_by_xid(code: int, text: str) -> Iterator[tuple[Kind, str]]:
    if code in xids.CAUSES:
        yield "proof", xids.CAUSES[code]
    elif code in xids.OF_A_PROGRAM:
        yield "proof", "illegal-memory-access"
    elif code in xids.OF_NVLINK:
        # A line that was wrapped or cut may lack the word.
        if re.search(r"(?i)(?<!non)(?<!non-)fatal|caused by previous", text):
            yield "proof", "nvlink-error"
    elif code == xids.RECOVERY_ACTION:
        if re.search(r"to 0x0*[1-9a-f]\w* \((?!None)", text):
            yield "proof", "gpu-needs-reset"
    elif code not in xids.HARMLESS:
        yield "failure", ""


def _is_known(message: str) -> bool:
    text = _squashed(message)
    return any(kind == "proof" for kind, _, _ in vocabulary.found_in(text, 0, len(text)))


def _is_source_code(block: list[bytes], position: int, line: LogLine) -> bool:
    """The code that a traceback quotes may hold any message."""
    if line.message.startswith("    ") and position and "\n" not in line.message:
        earlier = _parsed(block[position - 1][:4000])
        return earlier.speaker == line.speaker and bool(_FRAME.match(earlier.message))
    return bool(_FRAMED_SOURCE.match(line.message))


def _last_frame(block: list[bytes], position: int, line: LogLine) -> str:
    """Returns the path and the line of code of the last frame before this line."""
    code = ""
    for message in _same_writer(block, range(position - 1, max(position - 30, -1), -1), line):
        if frame := _FRAME_PATH.match(message):
            return f"{frame[1] or frame[2]} {code}"
        if _OPENING.match(message) and message.strip():
            break
        if _LINE_OF_CODE.match(message):
            code = message
    return ""


def _keep(clues: list[Clue], clue: Clue) -> None:
    if len(clues) < _KEPT_OF_EACH:
        clues.append(clue)


_parsed = functools.lru_cache(maxsize=64)(lines.parse)


def _same_writer(block: list[bytes], positions: range, line: LogLine) -> Iterator[str]:
    """Yields the same writer's messages, and unprefixed lines, which may be wrapped text."""
    for position in positions:
        other = _parsed(block[position][:4000])
        if other.speaker == line.speaker or other.text == other.message:
            yield other.message


def _continues(earlier: str, later: str) -> bool:
    return len(earlier) in _WRAPPED_WIDTHS and not _OPENING.match(later)


def _continuations(block: list[bytes], position: int, line: LogLine) -> Iterator[str]:
    last = line.message
    for message in _same_writer(block, range(position + 1, min(position + 9, len(block))), line):
        if not _continues(last, message):
            return
        yield (last := message)


def _with_neighbours(
    block: list[bytes], position: int, line: LogLine
) -> tuple[bytes, bytes, bytes]:
    """Returns the message and the wrapped text around it, squashed, as (before, own, after)."""
    before, first = "", line.message
    for message in _same_writer(block, range(position - 1, max(position - 4, -1), -1), line):
        if not _continues(message, first):
            break
        before, first = message + before, message
    after = "".join(_continuations(block, position, line))
    return _squashed(before), _squashed(line.message), _squashed(after)


def _squashed(text: str) -> bytes:
    # With these words, XLA's exception quotes NCCL's last warning.
    return squash(text.replace("\n", "").replace("(may be unrelated)", "NCCL WARN").encode())
