"""One bisection: a case, run in one release of JAX after another."""

from dataclasses import replace

from packaging.version import Version

from jaxcomm.bisection import search
from jaxcomm.bisection.releases import Releases, Unavailable
from jaxcomm.core.causes import finding
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Phase
from jaxcomm.core.options import Options
from jaxcomm.core.progress import Progress
from jaxcomm.core.report import Report, Result
from jaxcomm.engine.heading import heading
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification import cases
from jaxcomm.verification.run import verify_cases
from jaxcomm.verification.runner import CaseRunner


class Bisector:
    def __init__(
        self, case: dict[str, str], releases: Releases, options: Options, watcher: Watcher
    ):
        self._case, self._releases, self._options, self._watcher = case, releases, options, watcher
        self._tried: dict[str, Result] = {}
        self._reports: dict[str, Report] = {}
        self._cause: str | None = None

    async def run(self, good: Version, bad: Version) -> Report:
        report, cancellation = heading("bisect", strict=False), self._watcher.cancellation
        problem = await self._try_end("--bad", bad, "fail") or await self._try_end(
            "--good", good, "pass"
        )
        if problem:
            cause = "interrupted" if cancellation.reason else "bad-range"
            report = replace(report, summary=problem, findings=(finding(cause, problem),))
        else:
            report = await self._search(report, good, bad)
        if seen := next(iter(self._reports.values()), None):
            gaps = cases.untested(seen)
            report = replace(report, platform=seen.platform, devices=seen.devices, not_tested=gaps)
        results = tuple(self._tried[version] for version in sorted(self._tried, key=Version))
        return replace(report, results=results, seconds=round(cancellation.elapsed, 2))

    async def _try_end(self, flag: str, version: Version, status: str) -> str | None:
        result = await self._try(str(version))
        if reason := self._watcher.cancellation.reason:
            return f"{reason} ended the run early"
        if result.status == status:
            self._cause = self._cause or self._reports[str(version)].findings[0].cause
            return None
        words = {"pass": "is right there", "fail": "is wrong there too"}
        outcome = words.get(result.status, f"did not run: {result.detail}")
        return f"{flag} {version}: the case {outcome}"

    async def _search(self, report: Report, good: Version, bad: Version) -> Report:
        cancellation = self._watcher.cancellation
        self._watcher.progress.working(None, Phase("list the releases of JAX", "host"))
        try:
            ordered = await self._releases.between(min(good, bad), max(good, bad))
        except UsageError as error:
            cause = "interrupted" if cancellation.reason else "bad-range"
            return replace(report, summary=str(error), findings=(finding(cause, str(error)),))
        versions = [str(version) for version in (ordered if good < bad else reversed(ordered))]
        versions[0], versions[-1] = str(good), str(bad)
        while not cancellation.reason and (version := search.next_release(versions, self._tried)):
            await self._try(version)
        outcome, found = search.conclude(versions, self._tried, self._reports)
        report = replace(report, verdict="fail", summary=found.summary, bisection=outcome)
        early = [finding("interrupted", f"{cancellation.reason} ended the run early", "warn")]
        return replace(report, findings=(found, *early * bool(cancellation.reason)))

    async def _try(self, version: str) -> Result:
        progress, quiet = self._watcher.progress, replace(self._watcher, progress=Progress())
        progress.working(None, Phase(f"install JAX {version}", "host"))
        try:
            python = await self._releases.python_with(Version(version))
        except Unavailable as error:
            result = Result(f"jax.{version}", "skip", f"it does not install: {error}")
        else:
            progress.working(None, Phase(f"run the case on JAX {version}", "host"))
            runner = CaseRunner(self._options, quiet, python)
            report = await verify_cases(self._case, self._options, quiet, runner)
            self._reports[version] = report
            result = search.result_of(version, report, self._cause)
        self._tried[version] = result
        progress.tried(result)
        return result
