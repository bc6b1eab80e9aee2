"""What every report says of where and when it was made."""

import datetime
import os
import socket

import jaxcomm
from jaxcomm.core.report import Report
from jaxcomm.engine import environment


def heading(command: str, strict: bool) -> Report:
    return Report(
        command=command,
        strict=strict,
        versions={"jaxcomm": jaxcomm.__version__},
        environment=environment.for_report(os.environ),
        hostname=socket.gethostname(),
        started=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
    )
