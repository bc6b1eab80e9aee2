"""Finds the losses that a training job prints, and whether they are finite."""

import re

# Each starts with fixed letters, for a fast search. A loss may be labelled only by its step.
_NAMES = (
    rb"(?:oss|OSS)(?:[_/]\w{1,20})?[\"']?(?: is| ?[:=])? {0,12}[\"'\[]?(?:Array\(|tensor\()?[+-]?",
    rb"tep \d{1,12}: {1,12}[+-]?",
    rb"poch \d{1,12}: {1,12}[+-]?",
)
_NOT_FINITE = rb"(?:nan|NaN|NAN|inf|Inf)(?![\w/=:])"
_BAD = [re.compile(name + _NOT_FINITE) for name in _NAMES]
_ANY = [re.compile(rb"%b(?:(\.?\d)|%b)" % (name, _NOT_FINITE)) for name in _NAMES]
_WHOLE_NAME = re.compile(rb"(?i)(?:(?:best|min|lowest) )?[\w/]*[lse]\Z")
# These are not losses: a best value starts at inf, a loss scale overflows, a limit may be inf.
_NO_LOSS = re.compile(
    rb"(?i)best|min_|min |lowest|scale|prev|stop|criteri|thresh|limit|_tol|tol_|cutoff"
)
_QUOTED = 2000


def first_bad(block: bytes) -> dict[bytes, int]:
    """Maps the name of each loss to the offset where its first non-finite value ends."""
    found: dict[bytes, int] = {}
    if any(word in block for word in (b"nan", b"NaN", b"NAN", b"inf", b"Inf")):
        for match in (match for pattern in _BAD for match in pattern.finditer(block)):
            if name := _name(match):
                found.setdefault(name, match.end())
    return found


def last_values(block: bytes) -> dict[bytes, bool]:
    """Maps the name of each loss to whether its last value is finite."""
    return {_name(match): bool(match[1]) for pattern in _ANY for match in pattern.finditer(block)}


def line_at(block: bytes, at: int) -> bytes:
    """Returns the line at this offset; for a progress bar, only the update shown there."""
    before, after = block[max(at - _QUOTED, 0) : at], block[at : at + 100]
    return re.split(b"[\r\n]", before)[-1] + re.split(b"[\r\n]", after)[0]


def _name(match: re.Match[bytes]) -> bytes:
    start = _WHOLE_NAME.search(match.string[max(match.start() - 40, 0) : match.start()])
    name = start[0] + re.split(rb"\W", match[0].replace(b"/", b"_"))[0] if start else b""
    return b"" if _NO_LOSS.search(name) else name
