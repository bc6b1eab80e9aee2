"""Runs tasks on cards that another job may use, or begin to use during the run."""

import asyncio
from collections.abc import Awaitable, Callable

from jaxcomm.checks.runner import Runner
from jaxcomm.core.node import Node
from jaxcomm.core.task import Task
from jaxcomm.core.trial import Trial
from jaxcomm.node import other_jobs


class SharedCardRunner:
    """Keeps the breakdowns that such a job causes from the diagnosis."""

    def __init__(self, runner: Runner, node: Node, survey: Callable[[], Awaitable[Node]]) -> None:
        self._runner, self._node, self._survey = runner, node, survey

    def has_room(self, task: Task, most_workers: int) -> bool:
        return self._runner.has_room(task, most_workers)

    def start(self, task: Task, most_workers: int) -> "asyncio.Task[Trial]":
        return asyncio.create_task(self._judge(self._runner.start(task, most_workers)))

    async def _judge(self, running: Awaitable[Trial]) -> Trial:
        trial = self._excused(await running)
        unexplained = any(each.ending != "interrupted" for each in trial.breakdowns)
        if unexplained and other_jobs.ran_out_of_memory(trial.outcomes):
            self._node = other_jobs.with_newcomers(self._node, await self._survey())
            return self._excused(trial)
        return trial

    def _excused(self, trial: Trial) -> Trial:
        return other_jobs.excused(trial, dict(enumerate(self._node.gpus)))
