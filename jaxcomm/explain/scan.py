"""Collects the clues in files, or in a text."""

from collections.abc import Sequence

from jaxcomm.core.errors import UsageError
from jaxcomm.explain.clues import Clues
from jaxcomm.explain.line_filter import LineFilter
from jaxcomm.explain.reading import Blocks, NotText, files_in


def scan_files(paths: Sequence[str]) -> tuple[Clues, dict[str, int], list[str]]:
    """The clues, the number of lines in each file, and what could not be read."""
    clues, lengths, gaps = Clues(), {}, []
    for path, named in files_in(paths):
        blocks, line_filter = Blocks(path), LineFilter(clues.read)
        clues.begin(blocks.name)
        try:
            line_filter.feed(blocks)
        except UsageError as error:
            # A rank's empty file among others is no reason to refuse them all.
            if named and (len(paths) == 1 or not isinstance(error, NotText)):
                raise
            gaps.append(f"{error}.")
            continue
        lengths[blocks.name] = line_filter.lines
        if blocks.damage:
            gaps.append(f"{blocks.name} after line {line_filter.lines:,}: {blocks.damage}.")
    if not lengths:
        raise UsageError(
            f"there is no log in {', '.join(paths[:3])}: {(gaps or ['no file.'])[0][:-1]}"
        )
    return clues, lengths, gaps


def scan_text(text: str) -> Clues:
    clues = Clues()
    LineFilter(clues.read).feed([(text.encode(errors="replace"), False)])
    return clues
