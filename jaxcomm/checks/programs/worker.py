"""A worker: it starts JAX, then runs the tasks that it is sent, one at a time."""

import importlib

from jaxcomm.core import catalog
from jaxcomm.core.events import Done, Skipped
from jaxcomm.device import backend, programs
from jaxcomm.device.context import CheckContext
from jaxcomm.device.proof import MemoryGrows, NotSharded
from jaxcomm.device.transport.interface import TransportMissing
from jaxcomm.device.transport.peers import RanksDisagree
from jaxcomm.engine.requests import Assignment, StartBackend
from jaxcomm.engine.worker.channel import Channel

_CAUSES = {
    MemoryGrows: "memory-leak",
    NotSharded: "not-sharded",
    RanksDisagree: "collective-mismatch",
    TransportMissing: "nccl-missing",
}


def main(channel: Channel) -> None:
    request = channel.receive()
    assert isinstance(request, StartBackend)
    machine = backend.start(request, channel)
    channel.emit(Done())
    while isinstance(assignment := channel.receive(), Assignment):
        task, folders = assignment.task, assignment.folders
        context = CheckContext(machine, task, channel, assignment.rank, folders.cache)
        # Where each card works alone, the same program comes up for one after another.
        shares = task.purpose == "check" and catalog.BY_ID[task.check].nccl == "none"
        try:
            with programs.shared(folders.shared * shares):
                run_check(context)
        except tuple(_CAUSES) as error:
            channel.fail(error, _CAUSES[type(error)])
            return
        channel.emit(Done())


def run_check(context: CheckContext) -> None:
    check = catalog.BY_ID[context.task.check]
    assert check.function is not None
    module, _, name = check.function.rpartition(".")
    function = getattr(importlib.import_module(f"jaxcomm.checks.programs.{module}"), name)
    try:
        function(context, **check.arguments)
    except TransportMissing as error:
        if check.demands_cupy:
            raise
        context.emit(Skipped(str(error)))
