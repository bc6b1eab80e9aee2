"""Keeps secrets out of text and records, as reports get attached to public tickets."""

import contextlib
import dataclasses
import functools
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

T = TypeVar("T")
MASK = "REDACTED"  # a plain word, which means nothing to a shell or in a URL

_SECRET_WORD = re.compile(
    r"(.*(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL)|(API|ACCESS|AUTH|PRIVATE|SECRET)?KEY)"
    r"S?[0-9]*|PASS|O?AUTH|AUTHORIZATION"
)
# Training and compiler logs are full of keys, passes and tokens, so this pattern is stricter.
_SECRET_IN_LOWER_CASE = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|(api|access|auth|private|secret|account)_?key"
    r"|authorization|(amz|goog)_signature)[0-9]*$"
)
_HARMLESS_NAME = re.compile(
    r"_(path|file|dir|sock|name|type|mode|url|uri|token_ids?)$|(prng|rng|_in)_key$|_key_reuse$"
    r"|(^|_)(bos|eos|pad|unk|sep|cls|mask|next|per)_token$"
)
_HARMLESS_VALUE = re.compile(r"(?i)true|false|none|null|\$\{?[a-z_]+\}?|token\[\].*")
_SMALL_NUMBER = re.compile(r"[0-9]{1,7}(\.[0-9]+)?")
_HINT = re.compile("token|secret|pass|credential|key|auth|signature")  # in every secret's name
_NAME = re.compile(
    r"(?<![\w-])(?P<name>[\w-]{3,80})(?P<quote>\\?[\"'])?(?P<sign>=| = |: ?| (?=[^\s-]))"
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
# Too short or too plain a value would also match words and numbers that are no secret.
_DISTINCTIVE = re.compile(r"(?![/~])(?:.{12,}|(?=.*[A-Za-z])(?=.*[^A-Za-z]).{6,})", re.S)
_AROUND_AN_EXCERPT = 1000
_LAUNCHER_ARG = "--launcher-arg="
_IDENTIFIERS = frozenset(("id", "checks", "cause", "digest", "values"))


def is_secret(variable: str) -> bool:
    """Judges a variable by the words in its name: NCCL_API_KEY is secret, NCCL_IB_PKEY is not."""
    words = variable.upper().split("_")
    return any(map(_SECRET_WORD.fullmatch, words)) and not _HARMLESS_NAME.search(variable.lower())


def redact(text: str) -> str:
    return _masked(text, _own_secrets(), 0, len(text))


def excerpt(text: str, start: int, end: int) -> str:
    """Returns `text[start:end]` with secrets masked, even those that the slice cuts through."""
    first = max(start - _AROUND_AN_EXCERPT, 0)
    around = text[first : end + _AROUND_AN_EXCERPT]
    return _masked(around, _own_secrets(), start - first, end - first)


def redacted(record: T) -> T:
    """Returns a report, or any tree of records and JSON values, with its secrets masked."""
    own = _own_secrets()
    return cast(T, _walk(record, functools.cache(lambda text: _masked(text, own, 0, len(text)))))


def _walk(value: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, (tuple, list)):
        return type(value)([item if type(item) is int else _walk(item, clean) for item in value])
    if isinstance(value, dict):
        return {
            key: MASK if key.isupper() and _holds_a_secret(key, item) else _walk(item, clean)
            for key, item in value.items()
        }
    if not hasattr(value, "__dataclass_fields__"):
        return value
    changes = {}
    for name, old in vars(value).items():
        if old and name not in _IDENTIFIERS and not isinstance(old, (int, float)):
            new = _command(old, clean) if name == "rerun" else _walk(old, clean)
            if new != old:
                changes[name] = new
    return dataclasses.replace(value, **changes) if changes else value


def _command(line: str, clean: Callable[[str], str]) -> str:
    """Redacts word by word, as a secret may contain spaces or quotes, or be a word of its own."""
    with contextlib.suppress(ValueError):
        words = shlex.split(line)
        cleaned = [clean(word) for word in _launcher_words(words)]
        return line if cleaned == words else shlex.join(cleaned)
    return clean(line)


def _launcher_words(words: Sequence[str]) -> Iterator[str]:
    bare = [word.removeprefix(_LAUNCHER_ARG) for word in words]
    for position, word in enumerate(words):
        flag, name = ["", "", *bare][position : position + 2]
        is_named = name.startswith("-") or flag in ("-env", "-genv")
        if not word.startswith(_LAUNCHER_ARG):
            yield word
        elif is_named and "=" not in name and _holds_a_secret(name, bare[position]):
            yield word if bare[position].startswith("-") else _LAUNCHER_ARG + MASK
        else:
            yield ",".join(map(_setting, re.split(r",(?=[\w-]+=)", word)))


def _setting(text: str) -> str:
    for match in re.finditer(r"([\w-]+)=", text):
        if _holds_a_secret(match[1], text[match.end() :]):
            return text[: match.end()] + MASK
    return text


@functools.lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool:
    name = name.lstrip("-").replace("-", "_")
    if name.isupper():
        return is_secret(name)
    return bool(_SECRET_IN_LOWER_CASE.search(name.lower())) and not _HARMLESS_NAME.search(name)


def _holds_a_secret(name: str, value: object) -> bool:
    if not (isinstance(value, str) and value and _names_a_secret(name)):
        return False
    is_a_count = "pass" not in name.lower() and _SMALL_NUMBER.fullmatch(value)
    return not is_a_count and not _HARMLESS_VALUE.fullmatch(value)


def _own_secrets() -> list[str]:
    """Returns the secrets in this environment, which a log may print without their names."""
    values = (os.environ[name] for name in os.environ if _names_a_secret(name))
    return [value for value in values if _DISTINCTIVE.fullmatch(value)]


def _spans(text: str, own: Sequence[str]) -> Iterator[tuple[int, int]]:
    for secret in (secret for secret in own if secret in text):
        yield from (match.span() for match in re.finditer(re.escape(secret), text))
    for shape in _SHAPES:
        yield from (match.span(1) for match in shape.finditer(text))
    position = 0 if _HINT.search(text.lower()) else len(text)
    while named := _NAME.search(text, position):
        position = named.end()
        is_setting = _names_a_secret(named["name"]) and _is_a_setting(*named.groups())
        if is_setting and (value := _VALUE.match(text, position)):
            position, group = value.end(), "quoted" if value["quote"] else "bare"
            if _holds_a_secret(named["name"], value[group]):
                yield value.span(group)


def _is_a_setting(name: str, quote: str | None, sign: str) -> bool:
    """Tells a setting from prose such as "unexpected token: x" or "set HF_TOKEN first"."""
    if sign == " ":
        return name.startswith("--") and not quote
    return "=" in sign or bool(quote or re.search("(?i)[_-]|passw|authorization|apikey", name))


def _masked(text: str, own: Sequence[str], start: int, end: int) -> str:
    pieces: list[str] = []
    for first, last in sorted(_spans(text, own)):
        if last > start and first < end:
            if first >= start or not pieces:
                pieces += [text[start:first], MASK]
            start = last
    return "".join(pieces) + text[start:end]
