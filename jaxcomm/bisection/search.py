"""Which release to try next, and what the tries so far show."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from packaging.version import Version

from jaxcomm.core import causes
from jaxcomm.core.causes import finding
from jaxcomm.core.report import Bisection, Finding, Report, Result
from jaxcomm.core.text import some


def result_of(version: str, report: Report, cause_of_bad: str | None) -> Result:
    """A release is skipped unless it is right, or wrong in the way that the bad one is."""
    (result, *_), cause = report.results, report.findings[0].cause if report.findings else None
    result = replace(result, id=f"jax.{version}")
    if Version(report.versions.get("jax", version)) != Version(version):
        detail = f"JAX {report.versions['jax']} was imported instead; is it in PYTHONPATH?"
        return Result(result.id, "skip", detail)
    if result.status == "warn" and cause == "not-sharded":
        return Result(result.id, "skip", result.detail)
    if result.status in ("pass", "warn"):
        return replace(result, status="pass")
    ran = report.results[0].id.startswith("verify.") and not causes.of(cause).no_verdict
    if ran and result.status == "fail" and cause_of_bad in (None, cause):
        return result
    return Result(result.id, "skip", report.findings[0].summary if cause else result.detail)


def window(versions: Sequence[str], tried: Mapping[str, Result]) -> tuple[int, int]:
    """The positions of the last release known to be good, and of the first known to be bad."""
    statuses = [tried[version].status if version in tried else None for version in versions]
    bad = statuses.index("fail")
    return max(n for n in range(bad) if statuses[n] == "pass"), bad


def next_release(versions: Sequence[str], tried: Mapping[str, Result]) -> str | None:
    good, bad = window(versions, tried)
    untried = [n for n in range(good + 1, bad) if versions[n] not in tried]
    return versions[min(untried, key=lambda n: abs(2 * n - good - bad))] if untried else None


def conclude(
    versions: Sequence[str], tried: Mapping[str, Result], reports: Mapping[str, Report]
) -> tuple[Bisection, Finding]:
    """`versions` lead from the good end to the bad one."""
    good, bad = window(versions, tried)
    unknown = tuple(versions[good + 1 : bad])
    seen = reports[versions[bad]].findings[0]
    summary = f"JAX {versions[bad]} is the first bad release; {versions[good]} is the last good one"
    lines = [seen.summary, *seen.evidence]
    if unknown:
        summary = f"the first bad release is one of {some([*unknown, versions[bad]], 12)}"
        lines.insert(
            0, f"{versions[good]} is good and {versions[bad]} is bad; none between was run"
        )
    advice = f"Stay on JAX {versions[good]} for this program, and report the case to JAX."
    found = replace(finding(seen.cause, summary, evidence=tuple(lines)), advice=advice)
    first_bad = None if unknown else versions[bad]
    return Bisection(versions[good], first_bad, (*unknown, versions[bad])), found
