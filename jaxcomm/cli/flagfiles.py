"""--flagfile: options from a file, written as on a command line or as --name=value."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcomm.core.decoding import decoded
from jaxcomm.core.errors import UsageError

_FLAG = re.compile(r"--?flagfile(?:=(.*))?", re.S)
_ONE_WORD = re.compile(r"""-[\w-]+=(?!["']).*|[^-].*""")  # its value may hold spaces


def paths_in(words: Sequence[str]) -> Iterator[str]:
    for word, following in itertools.pairwise([*words, ""]):
        if flag := _FLAG.fullmatch(word):
            yield os.path.expanduser(flag[1] or following)


def expanded(words: Sequence[str], within: Sequence[str] = ()) -> list[str]:
    """Replaces each --flagfile by the options in its file. `within` are the files being read."""
    found, rest = list[str](), iter(words)
    for word in rest:
        if word == "--":
            found += [word, *rest]
        elif flag := _FLAG.fullmatch(word):
            path = os.path.expanduser(next(rest, "") if flag[1] is None else flag[1])
            if path in within:
                raise UsageError(f"--flagfile {path!r} includes itself")
            found += expanded(list(_words_of(path)), [*within, path])
        else:
            found.append(word)
    return found


def _words_of(path: str) -> Iterator[str]:
    try:
        lines = "".join(decoded([Path(path).read_bytes()])).splitlines()
    except OSError as error:
        raise UsageError(f"cannot read --flagfile {path!r}: {error.strerror}") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", "//")):
            try:
                yield from [line] if _ONE_WORD.fullmatch(line) else shlex.split(line, comments=True)
            except ValueError as error:
                raise UsageError(f"--flagfile {path!r}, line {number}: {error}") from None
