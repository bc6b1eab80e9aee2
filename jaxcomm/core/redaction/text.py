"""Finds secrets in free text, by their names and their shapes."""

import re
from collections.abc import Iterator, Sequence

from jaxcomm.core.redaction.names import is_secret_in_a_log

MASK = "REDACTED"  # a plain word, which means nothing to a shell or in a URL

_HARMLESS_VALUE = re.compile(r"(?i)true|false|none|null|\$\{?[a-z_]+\}?|token\[\].*")
_SMALL_NUMBER = re.compile(r"[0-9]{1,7}(\.[0-9]+)?")
_HINT = re.compile("token|secret|pass|credential|key|auth|signature")  # in every secret's name
_NAME = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{3,80})(?P<quote>\\?[\"'])?"
    r"(?P<sign>=| = |: ?|,? (?=[^\s-])(?![\"']-))"
)
# An unquoted value ends before the next setting of a list, or the punctuation after it.
_VALUE = re.compile(
    r"""(?:b?(?P<quote>\\?["'])(?!(?P=quote))(?P<quoted>(?:\\.|.)+?)(?=(?P=quote)|$)
      | (?:(?:Bearer|Basic|[Tt]oken)[ ])?
        (?P<bare>[^\s"'=]\S*?)(?=[,;&][\w-]{1,80}=|["'][,:]|[,;)}\]"']{0,8}(?:\s|$)))
    """,
    re.X | re.M,
)
# Each has the secret as its first group.
_SHAPES = tuple(
    map(
        re.compile,
        (
            r"://[^\s:/\[]{0,200}:(?![0-9]{1,5}[/?#,\"'])((?:(?!://)\S){1,500})@",
            r"://([\w%-]{20,500})@",
            r"(?<![^\s=\"',])[\w.-]{1,80}:([^\s@/]{1,200})@[\w.-]{1,200}:[0-9]{2,5}\b",
            r"[?&](?:sig|key|Signature)=([\w%+/=-]{16,})",
            r"\bBearer ([\w.~+/=-]{16,})",
            r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
            r"|sk-[\w-]{32,}|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b"
            r"|eyJ[\w-]{8,200}\.eyJ[\w-]{8,}\.[\w-]*)",
            r"PRIVATE KEY-----\s((?:[A-Za-z0-9+/=]{16,}\s?)+(?:[A-Za-z0-9+/=]+(?=\s-----))?)",
        ),
    )
)


def holds_a_secret(name: str, value: object) -> bool:
    if not (isinstance(value, str) and value and is_secret_in_a_log(name)):
        return False
    is_a_count = "pass" not in name.lower() and _SMALL_NUMBER.fullmatch(value)
    return not is_a_count and not _HARMLESS_VALUE.fullmatch(value)


def spans_in(text: str, known: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yields the places of secrets. `known` has patterns for those that need no name."""
    for secret in known:
        yield from (match.span() for match in re.finditer(secret, text))
    for shape in _SHAPES:
        yield from (match.span(1) for match in shape.finditer(text))
    position = 0 if _HINT.search(text.lower()) else len(text)
    while named := _NAME.search(text, position):
        position = named.end()
        is_setting = is_secret_in_a_log(named["name"]) and _is_a_setting(*named.groups())
        if is_setting and (value := _VALUE.match(text, position)):
            position, group = value.end(), "quoted" if value["quote"] else "bare"
            if holds_a_secret(named["name"], value[group]):
                yield value.span(group)


def _is_a_setting(name: str, quote: str | None, sign: str) -> bool:
    """Tells a setting from prose such as "unexpected token: x" or "set HF_TOKEN first"."""
    if sign in (" ", ", "):  # the second is in a printed list of arguments
        return name.startswith("--") and bool(quote) == (sign == ", ")
    return "=" in sign or bool(quote or re.search("(?i)[_-]|passw|authorization|apikey", name))


def masked(text: str, known: Sequence[str], start: int, end: int) -> str:
    pieces: list[str] = []
    for first, last in sorted(spans_in(text, known)):
        if last > start and first < end:
            if first >= start or not pieces:
                pieces += [text[start:first], MASK]
            start = last
    return "".join(pieces) + text[start:end]
