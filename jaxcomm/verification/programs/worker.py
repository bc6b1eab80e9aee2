"""A worker that examines cases: the user's own, or generated ones."""

from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Done, Fact, Failed, Phase
from jaxcomm.core.wire import Examine, StartBackend
from jaxcomm.device import backend
from jaxcomm.engine.worker.channel import Channel
from jaxcomm.verification.programs import casefile
from jaxcomm.verification.programs.exactly import examine_exactly
from jaxcomm.verification.programs.examine import examine
from jaxcomm.verification.programs.traced import TooFewDevices


def main(channel: Channel) -> None:
    request = channel.receive()
    assert isinstance(request, StartBackend)
    backend.start(request, channel)
    channel.emit(Done())
    while isinstance(case := channel.receive(), Examine):
        try:
            channel.emit(Phase("load the case", "import"))
            loaded = casefile.load(case.path, case.source)
            (examine_exactly if case.exactly else examine)(loaded, channel.emit)
        except UsageError as error:
            if isinstance(error, TooFewDevices):
                channel.emit(Fact("devices needed", error.needed))
            channel.emit(Failed(str(error)))
        except (Exception, SystemExit) as error:
            channel.fail(error)
        else:
            channel.emit(Done())
