"""Surveys the node in a worker, since a call into a sick driver may never return."""

import asyncio
import os
from collections.abc import Mapping

from jaxcomm.core.events import Phase
from jaxcomm.core.report import Report
from jaxcomm.core.trial import Outcome
from jaxcomm.core.wire import Survey
from jaxcomm.engine import environment
from jaxcomm.engine.heading import heading
from jaxcomm.engine.local import ReapedProcess
from jaxcomm.engine.watch import Watcher
from jaxcomm.node import host


async def survey(settings: Mapping[str, str], use_cuda: bool, watcher: Watcher) -> Outcome:
    worker = ReapedProcess("node.survey.worker", settings)
    try:
        worker.send(Survey(use_cuda))
        return await watcher.follow_one(worker, Phase("start Python", "import"))
    finally:
        worker.kill()


def run_inventory(strict: bool, watcher: Watcher) -> Report:
    report = heading("inventory", strict)
    outcome = asyncio.run(survey(environment.for_workers(os.environ, 1, False), True, watcher))
    cancellation = watcher.cancellation
    report = host.describing(report, host.node_of(outcome))
    return host.conclude_inventory(
        report, host.judge_inventory(outcome), cancellation.reason, cancellation.elapsed
    )
