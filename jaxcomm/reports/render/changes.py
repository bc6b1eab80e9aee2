"""What changed between two reports, as lines of styled text."""

import typing
from collections.abc import Iterator

from jaxcomm.core.report import ChangeKind, Changes, NoteTopic
from jaxcomm.core.text import clip, some
from jaxcomm.reports.render.lines import Line, plain

_STYLES = {"newly wrong": "bold red", "vanished": "bold red", "fixed": "green"}
_TOPICS_SHOWN: tuple[NoteTopic, ...] = ("collectives changed", "slower", "bigger")
_NOTES_SHOWN = 4


def summary(changes: Changes) -> Iterator[Line]:
    yield []
    yield [("What differs:", "bold"), ("" if changes.settings else " no version or setting", "")]
    for name, before, after in changes.settings:
        yield plain(f"  {name}: {clip(before or '(none)')} -> {clip(after or '(none)')}")
    yield [("What changed:", "bold")]
    for kind in typing.get_args(ChangeKind):
        if ids := [change.id for change in changes.results if change.kind == kind]:
            names = "" if kind == "identical" else f": {some(ids, 4)}"
            yield [(f"  {len(ids):>5} {kind}", _STYLES.get(kind, "")), (names, "")]
    for topic in _TOPICS_SHOWN:
        notes = [(c.id, n) for c in changes.results for n in c.notes_on(topic)]
        if notes:
            yield plain(f"  {len(dict(notes)):>5} {topic}")
            for id_, note in notes[:_NOTES_SHOWN]:
                yield plain(f"          {id_}: {note.partition(': ')[2]}")
