"""The hooks of pytest --jaxcomm-verify. They leave it to the tests to import JAX."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from jaxcomm.core.report import Report
from jaxcomm.core.text import count, printable
from jaxcomm.core.verdict import with_allowances
from jaxcomm.reports.render import lines
from jaxcomm.verification.events import Observe
from jaxcomm.verification.self_test import STARTUP
from jaxcomm.verification.startup.jaxcomm_import_hook import after_jax

if TYPE_CHECKING:
    from jaxcomm.verification.in_process import Recorder

_PROPERTY = "jaxcomm"  # a test's own properties also come back from pytest-xdist


class VerifyInTests:
    def __init__(self, allow: Sequence[str]) -> None:
        self._allow = allow
        self._recorder: Recorder | None = None
        self._said: dict[str, None] = {}
        self._programs: set[str] = set()
        sys.path.append(STARTUP)  # where JAX finds the plugin that gives it virtual devices
        after_jax(self._watch)

    def _watch(self) -> None:
        from jaxcomm.verification.in_process import Recorder

        self._recorder = Recorder(Observe())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[None]:
        """A module may run programs as it is imported."""
        outcome: Any = yield
        if wrong := self._wrong([]):
            report = outcome.get_result()
            report.outcome, report.longrepr = "failed", f"{report.longrepr or ''}\n{wrong}".strip()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Iterator[None]:
        """Fails the test as if it had raised, so that a mark such as xfail keeps its meaning."""
        wrong = self._wrong(item.user_properties)
        if wrong and (call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception)):
            try:
                pytest.fail(wrong, pytrace=False)
            except pytest.fail.Exception:
                call.excinfo = pytest.ExceptionInfo.from_current()
        elif wrong:
            item.add_report_section(call.when, "jaxcomm", wrong)
        yield

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, text in report.user_properties:
            if name == _PROPERTY:
                self._programs.add(str(text).partition(": ")[0])
                self._said |= {str(text): None} if ": " in str(text) else {}

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        seen = count(len(self._programs), "function")
        summary = f"jaxcomm: the tests ran {seen} on several devices"
        terminalreporter.write_line(summary, yellow=not self._programs)
        for text in self._said:
            terminalreporter.write_line(f"  {text}", yellow=True)

    def _wrong(self, properties: list[tuple[str, object]]) -> str:
        shown: list[str] = []
        for judged in self._recorder.judge() if self._recorder else ():
            findings = with_allowances(Report(findings=judged.findings), self._allow).findings
            remarks = [f.summary for f in findings if f.severity == "warn" and not f.allowed]
            properties += [(_PROPERTY, printable(x)) for x in remarks or [judged.result.id]]
            for found in (each for each in findings if each.severity == "fail"):
                option = found.allow_with and found.allow_with.replace("--", "--jaxcomm-", 1)
                found = replace(found, allow_with=option)
                shown += (lines.as_text(line) for line in lines.finding(found))
        return "\n".join(shown)
