"""One bisection: a case or a command, run in one release of JAX after another."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace

from packaging.version import Version

from jaxcomm.bisection import symptoms
from jaxcomm.bisection.releases import Releases
from jaxcomm.bisection.symptoms import Symptom
from jaxcomm.core import causes, conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Phase
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.report import Bisection, Finding, Report, Result
from jaxcomm.core.text import some
from jaxcomm.core.verdict import settle
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.watch import Watcher
from jaxcomm.environments.probe import why_unfaithful
from jaxcomm.environments.uv import Unavailable
from jaxcomm.reports import costs
from jaxcomm.verification import turns
from jaxcomm.verification.workload import Workload
from jaxcomm.workspace import folder

Run = Callable[[Interpreter, Options, Watcher], Awaitable[Report]]


class Bisector:
    """Tries the releases between a good and a bad one, halving the range."""

    def __init__(self, workload: Workload, releases: Releases, options: Options, watcher: Watcher):
        self._workload, self._releases = workload, releases
        self._options, self._watcher = options, watcher
        self._noun = "command" if workload.command else "case"
        self._tried: dict[str, Result] = {}
        self._reports: dict[str, Report] = {}
        self._seen: dict[str, Finding] = {}
        self._slowdowns: dict[str, list[Finding]] = {}
        self._good = ""

    async def run(self, good: Version, bad: Version) -> Report:
        invocation, cancellation = self._options.invocation("bisect"), self._watcher.cancellation
        outcome, self._good = None, str(good)
        self._watcher.progress.notice(folder.notice())
        try:
            symptom = await self._try_the_ends(str(good), str(bad))
            outcome, found = await self._search(good, bad, symptom)
        except UsageError as error:
            found = finding("bad-range", str(error))
        early = f"{cancellation.reason} ended the run early"
        findings = [finding("interrupted", early) if cancellation.reason and not outcome else found]
        if outcome and cancellation.reason:
            findings.append(finding("interrupted", early, "warn"))
        seen = next(iter(self._reports.values()), Report())
        report = conclusion.build(
            invocation,
            Machine(seen.machine.platform, seen.devices),
            [self._tried[version] for version in sorted(self._tried, key=Version)],
            findings,
            seen.not_tested,
            cancellation.elapsed,
            bisection=outcome,
        )
        return settle(report, findings[0].summary, findings[0].summary)

    async def _try_the_ends(self, good: str, bad: str) -> Symptom:
        report = await self._report(bad)
        symptom = Symptom("")
        if report:
            symptom = Symptom.of(report) or await self._of_a_change(good, bad, report)
        for flag, version, status in (("--bad", bad, "fail"), ("--good", good, "pass")):
            result = await self._try(version, symptom)
            if result.status != status:
                words = {"pass": "is right there", "fail": f"fails there too: {result.detail}"}
                outcome = words.get(result.status, f"did not run: {result.detail}")
                raise UsageError(f"{flag} {version}: the {self._noun} {outcome}")
        return symptom

    async def _of_a_change(self, good: str, bad: str, report: Report) -> Symptom:
        """Returns the symptom where the bad release fails nothing by itself."""
        before = await self._report(good) if report.verdict != "error" else None
        found = before and (symptoms.changes(before, report) or await self._slower(bad))
        if not found:
            unfinished = (each for each in report.results if each.status == "error")
            return Symptom("", next(unfinished, report.results[0]).id)
        again = await self._run(good) if found[0].cause == "values-changed" else None
        if before and again and (unsteady := symptoms.changes(before, again)):
            raise UsageError(f"two runs on {good} differ, so give it a seed: {unsteady[0].summary}")
        return Symptom(found[0].cause, found[0].checks[0], before)

    async def _slower(self, version: str) -> list[Finding]:
        """Times a release by turns with the good one, once."""

        def by_itself(release: str) -> turns.Measure:
            return lambda: self._run(release, self._workload.measure)

        if version not in self._slowdowns:
            first = costs.paired(self._reports[self._good], self._reports[version])
            measures = by_itself(self._good), by_itself(version)
            found, _ = await turns.slowdowns(first, *measures, self._options.allow)
            self._slowdowns[version] = found
        return self._slowdowns[version]

    async def _search(
        self, good: Version, bad: Version, symptom: Symptom
    ) -> tuple[Bisection, Finding]:
        cancellation = self._watcher.cancellation
        self._watcher.progress.working(None, Phase("list the releases of JAX", "host"))
        ordered = await self._releases.between(min(good, bad), max(good, bad))
        versions = [str(version) for version in (ordered if good < bad else reversed(ordered))]
        versions[0], versions[-1] = str(good), str(bad)
        while not cancellation.reason and (version := next_release(versions, self._tried)):
            await self._try(version, symptom)
        return outcome_of(versions, self._tried, self._seen)

    async def _try(self, version: str, symptom: Symptom) -> Result:
        if report := await self._report(version):
            found = symptom.in_(report)
            if symptom.cause in symptoms.SLOWER:
                slower = await self._slower(version)
                found = next((each for each in slower if each.cause == symptom.cause), None)
            self._tried[version] = symptom.result_of(version, report, found)
            self._seen |= {version: found} if found else {}
        self._watcher.progress.tried(self._tried[version])
        return self._tried[version]

    async def _report(self, version: str) -> Report | None:
        is_new = version not in self._reports and version not in self._tried
        if is_new and (report := await self._run(version)):
            self._reports[version] = report
        return self._reports.get(version)

    async def _run(self, version: str, how: Run | None = None) -> Report | None:
        """Installs a release and runs the workload there. Returns None if it is skipped."""
        progress, why = self._watcher.progress, "it was interrupted"
        progress.working(None, Phase(f"install JAX {version}", "host"))
        try:
            python = await self._releases.python_with(Version(version))
        except Unavailable as error:
            why = f"it does not install: {error}"
        else:
            progress.working(None, Phase(f"run the {self._noun} on JAX {version}", "host"))
            report = await (how or self._workload.verify)(python, self._options, self._watcher)
            if not self._watcher.cancellation.reason and not (
                why := why_unfaithful(python, report)
            ):
                return report
        self._tried.setdefault(version, Result(f"jax.{version}", "skip", why))
        return None


def window(versions: Sequence[str], tried: Mapping[str, Result]) -> tuple[int, int]:
    """Returns the indices of the last known good release and of the first known bad one."""
    statuses = [tried[version].status if version in tried else None for version in versions]
    bad = statuses.index("fail")
    return max(n for n in range(bad) if statuses[n] == "pass"), bad


def next_release(versions: Sequence[str], tried: Mapping[str, Result]) -> str | None:
    good, bad = window(versions, tried)
    untried = [n for n in range(good + 1, bad) if versions[n] not in tried]
    return versions[min(untried, key=lambda n: abs(2 * n - good - bad))] if untried else None


def outcome_of(
    versions: Sequence[str], tried: Mapping[str, Result], seen_in: Mapping[str, Finding]
) -> tuple[Bisection, Finding]:
    """Builds the outcome and its finding. `versions` run from the good end to the bad one."""
    good, bad = window(versions, tried)
    unknown = tuple(versions[good + 1 : bad])
    seen = seen_in[versions[bad]]
    summary = f"JAX {versions[bad]} is the first bad release; {versions[good]} is the last good one"
    lines = [seen.summary, *seen.evidence]
    if unknown:
        summary = f"the first bad release is one of {some([*unknown, versions[bad]], 12)}"
        lines.insert(
            0, f"{versions[good]} is good and {versions[bad]} is bad; none between was run"
        )
    advice = f"Stay on JAX {versions[good]} for this program, and report the case to JAX."
    if seen.cause == "values-changed":
        advice = f"Stay on JAX {versions[good]} until you know which values are right."
        advice = seen.advice if seen.cure else f"{advice} JAX's changelog may tell."
    # Here code that does not run is what was looked for, and so a verdict.
    cause = "runtime-error" if causes.of(seen.cause).no_verdict else seen.cause
    found = finding(cause, summary, evidence=tuple(lines))
    found = replace(found, advice=advice, cure=seen.cure)
    first_bad = None if unknown else versions[bad]
    return Bisection(versions[good], first_bad, (*unknown, versions[bad])), found
