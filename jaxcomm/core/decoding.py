"""Decodes a user's file, and normalises the typographic characters that pasting introduces."""

import re
from collections.abc import Iterable, Iterator

import webencodings

_PLAIN = {
    **dict.fromkeys("\xa0\u2002\u2003\u2007\u2009\u200a\u202f\u3000", " "),
    **dict.fromkeys("\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ""),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u2010\u2011\u2212", "-"),
    **dict.fromkeys("\x85\u2028\u2029", "\n"),
    "\u2026": "...",
}
_MARK = re.compile(f"[{''.join(_PLAIN)}]")
_CONTROL = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")


def decoded(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decodes as UTF-8, or as a byte order mark says. Invalid bytes become U+FFFD."""
    texts, _ = webencodings.iter_decode(chunks, "utf-8")
    for text in texts:
        # Network file systems leave runs of zeros in logs.
        text = text.replace("\0", "")
        yield text if text.isascii() else _MARK.sub(lambda mark: _PLAIN[mark[0]], text)


def is_binary(text: str) -> bool:
    """Judges by the start of the text, allowing for a log's few control or damaged characters."""
    start = text[: 1 << 14]
    controls = len(_CONTROL.findall(start))
    return controls > max(2, len(start) / 30) and controls + start.count("\ufffd") > len(start) / 4
