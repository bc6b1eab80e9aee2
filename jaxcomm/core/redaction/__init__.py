"""Keeps secrets out of text and records, as reports get attached to public tickets."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from jaxcomm.core.redaction import commands
from jaxcomm.core.redaction.names import is_secret, is_secret_in_a_log
from jaxcomm.core.redaction.text import MASK, holds_a_secret, masked

__all__ = ["excerpt", "is_secret", "redact", "redacted", "remember_secrets_of", "rewritten"]

T = TypeVar("T")
# Too short or too plain a value would also match words and numbers that are no secret.
_DISTINCTIVE = re.compile(r"(?![/~])(?:.{12,}|(?=.*[A-Za-z])(?=.*[^A-Za-z]).{6,})", re.S)
_SHORTEST = 4
_AROUND_AN_EXCERPT = 1000
# These fields hold jaxcomm's own words and numbers, which programs read.
_IDENTIFIERS = frozenset(
    {"id", "checks", "cause", "digest", "values", "command", "verdict", "status", "severity"}
    | {"platform", "decision", "ending", "kind", "level", "versions", "started", "state"}
)
_of_commands: set[str] = set()


def remember_secrets_of(words: Sequence[str]) -> None:
    """Has a command's secrets masked wherever they appear, as its program may print them."""
    for secret in commands.masked(words)[1]:
        for form in {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *secret.splitlines()}:
            if len(form.strip()) >= _SHORTEST:
                edge = "" if _DISTINCTIVE.fullmatch(form) else r"(?<!\w)"
                _of_commands.add(edge + re.escape(form.strip()) + edge.replace("<", ""))


def redact(text: str) -> str:
    return masked(text, _known(), 0, len(text))


def excerpt(text: str, start: int, end: int) -> str:
    """Returns `text[start:end]` with secrets masked, even those that the slice cuts through."""
    first = max(start - _AROUND_AN_EXCERPT, 0)
    return masked(text[first : end + _AROUND_AN_EXCERPT], _known(), start - first, end - first)


def redacted(record: T) -> T:
    """Returns a report, or any tree of records and JSON values, with its secrets masked."""
    known = _known()
    clean = functools.cache(lambda text: masked(text, known, 0, len(text)))

    def by_name(name: str, text: str) -> str:
        if name == "rerun":
            return _command(text, clean)
        return MASK if name.isupper() and holds_a_secret(name, text) else clean(text)

    return cast(T, _walk(record, "", by_name))


def rewritten(record: T, change: Callable[[str], str]) -> T:
    """Applies `change` to each text in a tree of records, other than its identifiers."""
    return cast(T, _walk(record, "", lambda _, text: change(text)))


def _walk(value: Any, name: str, change: Callable[[str, str], str]) -> Any:
    if isinstance(value, str):
        return change(name, value)
    if isinstance(value, (tuple, list)):
        return type(value)([x if type(x) is int else _walk(x, "", change) for x in value])
    if isinstance(value, dict):
        return {key: _walk(item, key, change) for key, item in value.items()}
    if not hasattr(value, "__dataclass_fields__"):
        return value
    changes = {}
    for field, old in vars(value).items():
        is_text = old and field not in _IDENTIFIERS and not isinstance(old, (int, float))
        if is_text and (new := _walk(old, field, change)) != old:
            changes[field] = new
    return dataclasses.replace(value, **changes) if changes else value


def _command(line: str, clean: Callable[[str], str]) -> str:
    with contextlib.suppress(ValueError):
        words = shlex.split(line)
        cleaned = list(map(clean, commands.masked(words)[0]))
        return line if cleaned == words else shlex.join(cleaned)
    return clean(line)


def _known() -> list[str]:
    """Returns patterns for the secrets that a log may print without their names."""
    values = (os.environ[name] for name in os.environ if is_secret_in_a_log(name))
    return [*(re.escape(value) for value in values if _DISTINCTIVE.fullmatch(value)), *_of_commands]
