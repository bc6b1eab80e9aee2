"""Finds the secrets in a command, whose words give each other their meaning."""

import contextlib
import re
import shlex
from collections.abc import Sequence

from jaxcomm.core.redaction.names import is_secret_in_a_command
from jaxcomm.core.redaction.text import MASK, spans_in

_LAUNCHER_ARG = "--launcher-arg="
_NAME = r"[\w.\[\]@+~-]{1,200}"
# The name may be in a list, a URL, a connection string, JSON or YAML; or be an option in a list.
_SETTING = re.compile(
    rf"(?:^|(?<=[,=/;&?{{\[(\s\"']))(?P<name>{_NAME}?)(?:\\?[\"'])? ?(?:=|:(?!//)|(?P<listed>,))"
)
_PIECE = re.compile(r"""[^\s,;&{}\[\]"'\\]+""")
_NEXT_SETTING = re.compile(rf",{_NAME}=|\Z")
_LONG_OPTION = re.compile(r"--[a-z][a-z_.-]*(?:=.*)?|--|-[a-z]", re.S)
_HARMLESS_VALUE = re.compile(r"(?i:true|false|none|null)|\$\{?[A-Z_]+\}?|")
_FILE = re.compile(r"\.(?:py|sh|ya?ml|json|txt|toml|gin)$")
_MOST_SHELLS = 4


def masked(words: Sequence[str], shells: int = 0) -> tuple[list[str], list[str]]:
    """Returns the words without their secrets, and those secrets."""
    shown, secrets = list[str](), list[str]()
    bare = [word.removeprefix(_LAUNCHER_ARG) for word in words]
    is_in_a_list = False
    for word, own, before in zip(words, bare, ["", *bare], strict=False):
        is_a_script = bool(re.fullmatch(r"-[a-z]*c|--wrap", before))
        spans = [] if is_a_script else _settings(own)
        # Within a structure, the value's end is not known. Its start may be printed by itself.
        secrets += (piece for a, b in spans if a for piece in _first_piece(own[a:b]))
        name = before.rpartition("=")[2] if before.startswith("-") else before
        is_named = _names_the_next(name) and not _LONG_OPTION.fullmatch(own)
        is_in_a_list = (is_named and name.endswith("s")) or (is_in_a_list and own[:1] != "-")
        if is_named or is_in_a_list:
            spans.append((0, len(own)))
        spans = [(a, b) for a, b in spans if not _HARMLESS_VALUE.fullmatch(own[a:b])]
        spans += spans_in(own, ())
        secrets += (own[a:b] for a, b in spans)
        if re.search(r"\s", own) and shells < _MOST_SHELLS:
            # It may be a command in turn, as after `sh -c`, `ssh HOST` or `--args=`.
            for secret in masked(_split(re.sub(r"^--[\w-]+=", "", own)), shells + 1)[1]:
                places = re.finditer(rf"(?<!\w){re.escape(secret)}(?!\w)", own)
                spans += [place.span() for place in places] or [(0, len(own))]
                secrets.append(secret)
        shown.append(word.removesuffix(own) + _without(own, spans))
    return shown, secrets


def _names_the_next(word: str) -> bool:
    return bool(re.fullmatch(_NAME, word) and not _FILE.search(word)) and (
        is_secret_in_a_command(word)
    )


def _settings(word: str) -> list[tuple[int, int]]:
    """Finds the values in --name=VALUE, a.b=VALUE, and lists such as --export=ALL,NAME=VALUE."""
    spans = []
    for setting in _SETTING.finditer(word):
        name = setting["name"]
        if _names_the_next(name) and (name.startswith("--") or not setting["listed"]):
            following = _NEXT_SETTING.search(word, setting.end())
            end = following.start() if following and setting.start() else len(word)
            spans.append((setting.end(), end))
    return spans


def _first_piece(value: str) -> list[str]:
    return [each for each in _PIECE.findall(value)[:1] if not _HARMLESS_VALUE.fullmatch(each)]


def _split(script: str) -> list[str]:
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    with contextlib.suppress(ValueError):
        return [word for word in lexer if word != "\n"]
    return script.split()


def _without(word: str, spans: Sequence[tuple[int, int]]) -> str:
    pieces, position = [], -1
    for start, end in sorted(spans):
        if start > position:
            pieces += [word[max(position, 0) : start], MASK]
        position = max(position, end)
    return "".join(pieces) + word[max(position, 0) :]
