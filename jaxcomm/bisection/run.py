"""One bisection: a case or a command, run in one release of JAX after another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from packaging.version import Version

from jaxcomm.bisection import symptoms
from jaxcomm.bisection.releases import Releases
from jaxcomm.bisection.symptoms import Symptom
from jaxcomm.core import conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Phase
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.report import Bisection, Finding, Report, Result
from jaxcomm.core.text import some
from jaxcomm.core.verdict import settle
from jaxcomm.engine.watch import Watcher
from jaxcomm.environments.probe import why_unfaithful
from jaxcomm.environments.uv import Unavailable
from jaxcomm.verification.workload import Workload
from jaxcomm.workspace import folder


class Bisector:
    """Tries the releases between a good and a bad one, halving the range."""

    def __init__(self, workload: Workload, releases: Releases, options: Options, watcher: Watcher):
        self._workload, self._releases = workload, releases
        self._options, self._watcher = options, watcher
        self._noun = "command" if workload.command else "case"
        self._tried: dict[str, Result] = {}
        self._reports: dict[str, Report] = {}
        self._seen: dict[str, Finding] = {}

    async def run(self, good: Version, bad: Version) -> Report:
        invocation, cancellation = self._options.invocation("bisect"), self._watcher.cancellation
        outcome = None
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
        if report and (failures := symptoms.failures(report)):
            symptom = Symptom(failures[0].cause, failures[0].checks[0])
        else:
            symptom = await self._of_values(good, report) if report else Symptom("")
        for flag, version, status in (("--bad", bad, "fail"), ("--good", good, "pass")):
            result = await self._try(version, symptom)
            if result.status != status:
                words = {"pass": "is right there", "fail": "is wrong there too"}
                outcome = words.get(result.status, f"did not run: {result.detail}")
                raise UsageError(f"{flag} {version}: the {self._noun} {outcome}")
        return symptom

    async def _of_values(self, good: str, bad: Report) -> Symptom:
        """Returns the symptom where the bad release fails nothing by itself: changed values."""
        before = await self._report(good) if bad.verdict != "error" else None
        if not (before and (change := symptoms.changed_values(before, bad))):
            unfinished = (each for each in bad.results if each.status == "error")
            return Symptom("", next(unfinished, bad.results[0]).id)
        again = await self._run(good)
        if again and (unsteady := symptoms.changed_values(before, again)):
            raise UsageError(f"two runs on {good} differ, so give it a seed: {unsteady.summary}")
        return Symptom(change.cause, change.checks[0], before)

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
            self._tried[version] = symptom.result_of(version, report)
            self._seen |= {version: found} if (found := symptom.in_(report)) else {}
        self._watcher.progress.tried(self._tried[version])
        return self._tried[version]

    async def _report(self, version: str) -> Report | None:
        is_new = version not in self._reports and version not in self._tried
        if is_new and (report := await self._run(version)):
            self._reports[version] = report
        return self._reports.get(version)

    async def _run(self, version: str) -> Report | None:
        """Installs a release and runs the workload there. Returns None if it is skipped."""
        progress, why = self._watcher.progress, "it was interrupted"
        progress.working(None, Phase(f"install JAX {version}", "host"))
        try:
            python = await self._releases.python_with(Version(version))
        except Unavailable as error:
            why = f"it does not install: {error}"
        else:
            progress.working(None, Phase(f"run the {self._noun} on JAX {version}", "host"))
            report = await self._workload.verify(python, self._options, self._watcher)
            if not self._watcher.cancellation.reason and not (
                why := why_unfaithful(python, report)
            ):
                return report
        self._tried[version] = Result(f"jax.{version}", "skip", why)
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
    found = finding(seen.cause, summary, evidence=tuple(lines))
    found = replace(found, advice=advice, cure=seen.cure)
    first_bad = None if unknown else versions[bad]
    return Bisection(versions[good], first_bad, (*unknown, versions[bad])), found
