"""The entry point. It imports the rest late, since even importing can run out of memory."""

import sys
from collections.abc import Sequence

from jaxcomm.cli import shortage

_NO_VERDICT = 2


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        from jaxcomm.cli import commands

        return commands.run(words)
    except (Exception, KeyboardInterrupt) as error:
        # Python's own exit status for these is 1, which would read as a failed check.
        told = shortage.tell(error)
        try:
            from jaxcomm.cli import no_report

            if not told:
                no_report.tell(error)
            no_report.withdraw_metrics(error, words)
        except Exception:
            if not told:  # jaxcomm's own installation is broken
                sys.excepthook(type(error), error, error.__traceback__)
    return _NO_VERDICT
