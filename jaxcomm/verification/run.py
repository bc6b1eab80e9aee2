"""One run of the user's case files."""

import asyncio
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxcomm.core import conclusion
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.errors import UsageError
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report, Result
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification import cases
from jaxcomm.verification.events import Examine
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
    """`paths` are by the ids of their cases."""
    invocation, runner = (
        Invocation.now("verify", options.strict),
        runner or CaseRunner(options, watcher),
    )
    try:
        refused = await runner.start()
        watcher.progress.begin(runner.machine, () if refused else list(paths))
        if refused:
            results, findings, gaps = refused.results, refused.findings, []
        else:
            every = [_verify(id_, path, options, runner, watcher) for id_, path in paths.items()]
            judged = await asyncio.gather(*every)
            results = [each.result for each in judged]
            findings = [found for each in judged for found in each.findings]
            gaps = [gap for each in judged for gap in each.not_tested]
    finally:
        runner.close()
    return conclusion.conclude(
        invocation,
        runner.machine,
        results,
        findings,
        watcher.cancellation.reason,
        not_tested=[*cases.untested(runner.machine), *gaps],
        seconds=watcher.cancellation.elapsed,
    )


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
