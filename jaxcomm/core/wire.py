"""The protocol between processes: one JSON object a line, never pickle."""

import json
import signal
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

from jaxcomm.core import codec

M = TypeVar("M", bound="Message")

Stream = Literal["events", "log", "stack"]  # of a worker
MAX_LINE_BYTES = 4 << 20
STACK_SIGNAL = signal.SIGUSR2  # makes a worker write its Python stacks
# To a fork server: a worker's number, and a signal for it, or 0 to fork it.
FORK_ORDER = struct.Struct("IB")
_KINDS: dict[str, type["Message"]] = {}


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: object) -> Callable[[type], type]:  # new in Python 3.11
        return lambda kind: kind


@dataclass_transform(frozen_default=True)
class Message:
    """The base of all messages. Each subclass becomes a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        if _KINDS.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"two kinds of message are called {cls.__name__}")
        dataclass(frozen=True)(cls)


class Request(Message):
    """A message from the supervisor to a worker."""


class FromWorker(Message):
    """A message from a worker to the supervisor."""


class Event(FromWorker):
    """A message that the supervisor records. Verdicts are based on nothing else."""


class FaultActed(FromWorker):
    """Says that a planted fault took effect. It is not an Event, so the diagnosis cannot see it."""

    fault: str


Emit = Callable[[FromWorker], None]


def dump(message: Message) -> bytes:
    body = {"type": type(message).__name__, **codec.encode(message)}
    return json.dumps(body, allow_nan=False).encode() + b"\n"


def load(line: bytes, expected: type[M]) -> M:
    try:
        body = json.loads(line)
        kind = _KINDS[body["type"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise codec.DecodeError(f"not a message: {line[:60]!r}") from None
    if not issubclass(kind, expected):
        raise codec.DecodeError(f"a {kind.__name__} is no {expected.__name__}")
    return codec.decode(kind, body)
