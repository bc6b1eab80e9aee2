"""One run of the user's case files."""

import asyncio
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxcomm.core.errors import UsageError
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report, Result
from jaxcomm.core.verdict import with_verdict
from jaxcomm.core.wire import Examine
from jaxcomm.diagnosis import mixed
from jaxcomm.engine.heading import heading
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification import cases
from jaxcomm.verification.runner import CaseRunner


def case_ids(paths: Sequence[str]) -> dict[str, str]:
    """The path of each case by its id, which stays the same when the folder moves."""
    for path in paths:
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            what = "is not a readable file" if os.path.exists(path) else "does not exist"
            raise UsageError(f"the case {path!r} {what}")
    files = {Path(os.path.abspath(path)): path for path in paths}
    stems, root = Counter(file.stem for file in files), os.path.commonpath(list(files))
    return {
        f"verify.{file.stem if stems[file.stem] == 1 else file.relative_to(root)}": path
        for file, path in files.items()
    }


async def verify_cases(
    paths: dict[str, str], options: Options, watcher: Watcher, runner: CaseRunner | None = None
) -> Report:
    runner = runner or CaseRunner(options, watcher)
    try:
        report = await runner.start(heading("verify", options.strict))
        watcher.progress.begin(report, list(paths) if runner.backend else ())
        if runner.backend:
            every = [_verify(id_, path, options, runner, watcher) for id_, path in paths.items()]
            judged = await asyncio.gather(*every)
            report = replace(
                report,
                results=tuple(each.result for each in judged),
                findings=tuple(mixed.with_masks(f, report) for j in judged for f in j.findings),
            )
    finally:
        runner.close()
    gaps = cases.untested(report)
    report = replace(report, not_tested=gaps, seconds=round(watcher.cancellation.elapsed, 2))
    return with_verdict(report, watcher.cancellation.reason)


async def _verify(
    id_: str, path: str, options: Options, runner: CaseRunner, watcher: Watcher
) -> cases.Judged:
    judged = await runner.examine(id_, Examine(path))
    judged = judged or cases.Judged(
        Result(id_, "skip", f"interrupted by {watcher.cancellation.reason}")
    )
    watcher.progress.finished(judged.result)
    rerun = shlex.join(["jaxcomm", "verify", path, *options.flags("platform", "devices")])
    return replace(judged, findings=tuple(replace(f, rerun=rerun) for f in judged.findings))
