"""One bisection: a case, run in one release of JAX after another."""

from dataclasses import replace

from packaging.version import Version

from jaxcomm.bisection import search
from jaxcomm.bisection.releases import Releases, Unavailable
from jaxcomm.core import conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Phase
from jaxcomm.core.machine import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.progress import Progress
from jaxcomm.core.report import Bisection, Finding, Report, Result
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification.run import verify_cases
from jaxcomm.verification.runner import CaseRunner


class Bisector:
    """Runs one case on the releases between a good and a bad one, halving the range."""

    def __init__(
        self, case: dict[str, str], releases: Releases, options: Options, watcher: Watcher
    ):
        self._case, self._releases, self._options, self._watcher = case, releases, options, watcher
        self._tried: dict[str, Result] = {}
        self._reports: dict[str, Report] = {}
        self._cause: str | None = None

    async def run(self, good: Version, bad: Version) -> Report:
        invocation, cancellation = Invocation.now("bisect"), self._watcher.cancellation
        problem = await self._try_end("--bad", bad, "fail")
        problem = problem or await self._try_end("--good", good, "pass")
        outcome = None
        try:
            if problem:
                raise UsageError(problem)
            outcome, found = await self._search(good, bad)
        except UsageError as error:
            found = finding("interrupted" if cancellation.reason else "bad-range", str(error))
        findings = [found]
        if outcome and cancellation.reason:
            early = f"{cancellation.reason} ended the run early"
            findings.append(finding("interrupted", early, "warn"))
        seen = next(iter(self._reports.values()), Report())
        return conclusion.build(
            invocation,
            Machine(seen.machine.platform, seen.devices),
            "fail" if outcome else "error",
            found.summary,
            [self._tried[version] for version in sorted(self._tried, key=Version)],
            findings,
            seen.not_tested,
            cancellation.elapsed,
            bisection=outcome,
        )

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

    async def _search(self, good: Version, bad: Version) -> tuple[Bisection, Finding]:
        cancellation = self._watcher.cancellation
        self._watcher.progress.working(None, Phase("list the releases of JAX", "host"))
        ordered = await self._releases.between(min(good, bad), max(good, bad))
        versions = [str(version) for version in (ordered if good < bad else reversed(ordered))]
        versions[0], versions[-1] = str(good), str(bad)
        while not cancellation.reason and (version := search.next_release(versions, self._tried)):
            await self._try(version)
        return search.conclude(versions, self._tried, self._reports)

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
