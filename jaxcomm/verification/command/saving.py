"""Keeps the case file of a function that went wrong, and sees whether it shows that by itself."""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path

from jaxcomm.core.options import Options
from jaxcomm.core.progress import Progress
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification.cases import Judged
from jaxcomm.verification.command.follow import Record
from jaxcomm.verification.events import Draft
from jaxcomm.verification.runner import CaseRunner, case_ids, verify_cases


async def keep(
    judged: Judged,
    record: Record,
    folder: Path,
    options: Options,
    watcher: Watcher,
    python: Interpreter | None,
) -> Judged:
    if judged.result.status != "fail":
        return judged
    own = [call for call in record.judge.calls if call.id == judged.result.id]
    own.sort(key=lambda call: not call.went_wrong)
    drafts = [draft for call in own for draft in call.outcomes[0].events_of(Draft)]
    if written := [draft.path for draft in drafts if os.path.exists(draft.path)]:
        path = _moved(Path(written[0]), folder, own[0].call.name)
        if record.backend and record.backend.platform.virtual:
            options = replace(options, devices=len(record.backend.devices))
        line = f"saved with its arguments as {path}{await _alone(path, options, watcher, python)}"
        result = replace(judged.result, facts={**judged.result.facts, "saved": path})
        judged = replace(judged, result=result)
    else:
        reasons = filter(None, (draft.problem for draft in drafts))
        line = f"not saved: {next(reasons, 'no replay of it went wrong')}"
    findings = (replace(found, evidence=(*found.evidence, line)) for found in judged.findings)
    return replace(judged, findings=tuple(findings))


def _moved(draft: Path, folder: Path, name: str) -> str:
    """Never replaces another file. The prefix keeps a case from hiding a module."""
    name = re.sub(r"\W", "_", name)[:100]
    paths = (folder / f"case_{name}{f'_{n}' * (n > 1)}.py" for n in itertools.count(1))
    path = next(p for p in paths if not any(map(os.path.lexists, (p, p.with_suffix(".npz")))))
    draft.with_suffix(".npz").rename(path.with_suffix(".npz"))
    return str(draft.rename(path))


async def _alone(path: str, options: Options, watcher: Watcher, python: Interpreter | None) -> str:
    quiet, once = replace(watcher, progress=Progress()), replace(options, diagnose=False)
    runner = CaseRunner(once, quiet, python)
    (result, *_) = (await verify_cases(case_ids([path]), once, quiet, runner)).results
    if result.status == "fail":
        return ", which fails by itself too"
    return f"; by itself that gives '{result.status}'" + f": {result.detail}" * bool(result.detail)
