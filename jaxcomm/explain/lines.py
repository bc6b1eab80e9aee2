"""Splits a log line into its message and its writer, by parsing the launchers' prefixes."""

import json
import re
from typing import NamedTuple

ESCAPES = re.compile(rb"(?:\x1b|\\u001b|#033|\^\[)\[[0-9;?]{0,40}[A-Za-z]|\x1b\([AB]")
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d"
_NAME = r"[\w.-]{1,80}"
_PREFIX = re.compile(
    rf"""[ \t]{{0,8}}(?:
        \[(?:rank|default|trainer)(?P<torch>\d{{1,7}})(?:\|\d+)?\]:?
      | \[(?:\d+,)?(?P<mpi>\d{{1,7}})\][ ]?<std(?:out|err)>:
      | (?P<srun>\d{{1,6}}):(?=[ \t]|$)
      | \([^()]{{0,80}}?\bpid=(?P<pid>\d+)(?:,[ ]ip=(?P<ip>{_NAME}))?\)
      | \((?:raylet|autoscaler)[^)]{{0,60}}\)
      | \[?{_DATE}[T _]{_TIME}(?:Z|[+-]\d\d:?\d\d)?\]?:?(?:[ ]std(?:out|err)[ ][FP](?=[ ]|$))?
      | \[{_TIME}\] | {_TIME}(?=[ ]) | \[[ ]*\d+(?:\.\d+)?\]
      | \[?(?:[A-Z][a-z]{{2}}[ ]+){{1,2}}\d\d?[ ]{_TIME}(?:[ ]\d{{4}}\])?
        (?:[ ](?P<syslog>{_NAME})[ ]{_NAME}(?:\[\d+\])?:)?
      | (?P<pdsh>\d+\.\d+\.\d+\.\d+|[a-z][a-z_-]{{0,40}}\d[\w.-]{{0,40}}):(?=[ ])
      | (?:ERROR|WARNING|INFO)[ ]\d\d-\d\d[ ]{_TIME}[ ]\[?[\w./]{{1,80}}:\d+\]
      | >(?=[ >]|$) | \*\*(?=\w) | \[pod/[^\]]{{1,200}}\] | {_NAME}[ ]+\|(?=[ ])
    )[ ]?""",
    re.X,
)
_MOST_PREFIXES = 8
_JSON_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload", "text")
_JSON_TRACEBACKS = ("exc_info", "exception", "stack_trace", "traceback")
_NCCL = re.compile(rf"(?<![\w.-])({_NAME}):\d+:\d+ \[(\d{{1,3}})\] ")
_RANK = re.compile(r"[\[ ]Rank (\d{1,7})\]")
_TESTS_HOST = re.compile(rf"^({_NAME}): Test ")
_GPU = re.compile(
    r"PCI:([0-9a-fA-F:]{10})|\bGPU ?([0-9a-fA-F]{4,8}:[0-9a-fA-F:.]{7})"
    r"|\bGPU[ _](\d{1,2})(?:_bfc| has)|cannot run it on device CUDA:(\d+)|HandleByIndex\((\d+)\)"
)


class LogLine(NamedTuple):
    text: str  # without colours
    message: str  # without prefixes either
    rank: int | None
    host: str | None
    speaker: str  # equal for the lines of one process, as far as the prefixes tell

    def whereabouts(self) -> tuple[int | None, str | None, str | None]:
        """Returns the rank, host and GPU, from the prefixes and from the message itself."""
        nccl, own_rank, gpu = (p.search(self.message[:2000]) for p in (_NCCL, _RANK, _GPU))
        named = nccl or _TESTS_HOST.match(self.message)
        return (
            int(own_rank[1]) if self.rank is None and own_rank else self.rank,
            named[1] if named else self.host,
            next(filter(None, gpu.groups())) if gpu else nccl[2] if nccl else None,
        )


def parse(raw: bytes) -> LogLine:
    text = _from_json(raw) if raw.lstrip().startswith(b"{") else None
    raw = raw if text is None else text.encode(errors="replace")
    text = ESCAPES.sub(b"", raw).decode(errors="replace").strip("\r\n\0\ufeff")
    return _unprefixed(text)


def segments(line: LogLine) -> list[LogLine]:
    """Splits a line at inner line breaks: a progress bar or JSON record may hold many writers."""
    first, *others = re.split("[\r\n]", line.message)
    prefix = line.text[: len(line.text) - len(line.message)]
    inner = (_unprefixed(prefix + other) for other in others if other)
    return [line._replace(text=prefix + first, message=first), *inner]


def _unprefixed(text: str) -> LogLine:
    position, found = 0, {}
    for _ in range(_MOST_PREFIXES):
        if not (prefix := _PREFIX.match(text, position)):
            break
        position = prefix.end()
        found.update({name: value for name, value in prefix.groupdict().items() if value})
    # The innermost launcher knows best: srun may number nodes where torchrun numbers ranks.
    rank = found.get("torch") or found.get("mpi") or found.get("srun")
    host = found.get("ip") or found.get("syslog") or found.get("pdsh")
    speaker = f"{host} {rank} {found.get('pid')}"
    return LogLine(text, text[position:], None if rank is None else int(rank), host, speaker)


def _from_json(raw: bytes) -> str | None:
    try:
        record = json.loads(raw.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None
    texts = {key: value for key, value in record.items() if isinstance(value, str)}
    message = [texts[key] for key in _JSON_KEYS if key in texts][:1]
    parts = message + [texts[key] for key in _JSON_TRACEBACKS if key in texts]
    return "\n".join(parts) if parts else None
