"""--launcher env on a node other than the first: it serves as an agent, and gets the report."""

import asyncio
import socket
import time
from dataclasses import replace

from jaxcomm.cluster import agent
from jaxcomm.cluster.agreement import asked_for
from jaxcomm.cluster.fleet import PATIENCE_TO_START
from jaxcomm.cluster.rendezvous import TOKEN, Rendezvous
from jaxcomm.core import conclusion
from jaxcomm.core.catalog import NODES_ANSWER
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Phase
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report, Result
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.watch import Watcher

_TICK, _RETRY_SECONDS, _ATTEMPT_SECONDS = 0.05, 0.25, 2.0
_FOR_THE_REPORT = 10.0  # seconds after the deadline
_ADVICE = (
    f"See that it runs the same command, with the same {TOKEN}, and that no two nodes have the "
    "same rank. If it is slow to start, raise --timeout."
)


async def follow(meeting: Rendezvous, options: Options, watcher: Watcher) -> Report:
    cancellation, progress = watcher.cancellation, watcher.progress
    invocation, first = options.invocation(), meeting.names[0]
    progress.working(None, Phase(f"wait for {first}", "start"))
    connection, problem = await _connect(meeting, cancellation)
    if connection:
        progress.working(None, Phase(f"work for {first}", "host"))
        # The first node says nothing while it waits for the last.
        silence = 2 * options.timeout * PATIENCE_TO_START + _FOR_THE_REPORT
        settings = {"token": meeting.token, "interface": options.interface, "silence": silence}
        own = "" if meeting.rank is None else meeting.names[meeting.rank]
        role = {
            "asked": asked_for(options, len(meeting.names)),
            "only_listens": meeting.only_listens,
        }
        serving = asyncio.create_task(
            agent.serve(connection, own, {**settings, "patience": 0, "role": role})
        )
        # The first node enforces the deadline, and may have started up to `patience` later.
        give_up = (options.deadline or 0) + meeting.patience + _FOR_THE_REPORT
        while not serving.done() and not _is_over(cancellation, give_up):
            await asyncio.wait([serving], timeout=_TICK)
        serving.cancel()
        (outcome,) = await asyncio.gather(serving, return_exceptions=True)
        if isinstance(outcome, Report):
            progress.begin(outcome.machine, [r.id for r in outcome.results], (), meeting.names)
            return outcome
        if isinstance(outcome, Exception) and not isinstance(outcome, OSError):
            raise outcome
        problem = "turned this node away, or went away before the verdict"
    if cancellation.reason and not cancellation.expired:
        return conclusion.conclude(invocation, Machine(), (), (), cancellation.reason)
    summary = f"{first}, the coordinator at {meeting.host}:{meeting.port}, {problem}"
    if meeting.only_listens:  # the process that works for this node knows more
        return conclusion.conclude(invocation, Machine(), (), [finding("launcher-failed", summary)])
    found = finding("node-unreachable", summary, nodes=(first,), checks=(NODES_ANSWER,))
    results, findings = [Result(NODES_ANSWER, "fail", summary)], [replace(found, advice=_ADVICE)]
    return conclusion.conclude(
        invocation, Machine(), results, findings, seconds=cancellation.elapsed
    )


def _is_over(cancellation: Cancellation, give_up: float) -> bool:
    return bool(cancellation.reason) and not (
        cancellation.expired and cancellation.elapsed < give_up
    )


async def _connect(
    meeting: Rendezvous, cancellation: Cancellation
) -> tuple[socket.socket | None, str]:
    """Retries until the first node answers. It may start later, and not resolve before then."""
    give_up, loop = time.monotonic() + meeting.patience, asyncio.get_running_loop()
    why = "the run ended"
    while time.monotonic() < give_up and not cancellation.reason:
        connection = socket.socket()
        connection.setblocking(False)
        try:
            attempt = loop.sock_connect(connection, (meeting.host, meeting.port))
            await asyncio.wait_for(attempt, _ATTEMPT_SECONDS)
        except (OSError, UnicodeError, asyncio.TimeoutError) as error:
            connection.close()
            why = str(error) or "no reply"
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            return connection, ""
    return None, f"never answered, in {cancellation.elapsed:.0f} s ({why})"
