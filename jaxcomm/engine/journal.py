"""--logs: keeps what every worker wrote and did, in a folder of the run's own."""

import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxcomm.core import codec
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Outcome
from jaxcomm.core.redaction import redact, redacted
from jaxcomm.core.report import Report
from jaxcomm.core.task import Task


class Journal:
    """Saves workers' logs and events. Without a folder it does nothing."""

    def __init__(self, parent: str | None, unsaved: list[str]) -> None:
        self._unsaved = unsaved
        self.folder: Path | None = None
        self.error: str | None = None
        self._entries = 0
        if parent is None:
            return
        try:
            Path(parent).mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        except OSError as error:
            raise UsageError(f"cannot keep logs in {parent!r}: {error.strerror}") from None

    def keep(self, title: str, outcomes: Sequence[Outcome], task: Task | None = None) -> None:
        self._entries += 1
        for rank, outcome in enumerate(outcomes if self.folder else ()):
            name = f"{self._entries:04}-{title}-rank{rank}"
            events = [{"type": type(e).__name__, **codec.encode(e)} for e in outcome.events]
            entry = {"name": name, "task": task, "phases": outcome.phases, "events": events}
            self._append("events.jsonl", json.dumps(redacted(codec.encode(entry))) + "\n")
            self._append(f"{name}.log", redact(outcome.log))
            if outcome.breakdown:
                self._append(f"{name}.stack", redact(outcome.breakdown.stack))

    def close(self, report: Report) -> Report:
        """Saves the report too, and returns it with the path of the logs."""
        if self.folder is None:
            return report
        self._append("report.json", report.to_json())
        problem = f" (incomplete: {self.error})" if self.error else ""
        return replace(report, logs=f"{self.folder}{problem}")

    def _append(self, name: str, text: str) -> None:
        """Appends to a file. Errors are only noted, so a full disk does not lose the report."""
        if self.folder and text:
            try:
                with open(self.folder / name, "a", encoding="utf-8", errors="replace") as file:
                    file.write(text)
            except OSError as error:
                if not self.error:
                    self._unsaved.append(f"cannot keep logs in {self.folder}: {error.strerror}")
                self.error = error.strerror
