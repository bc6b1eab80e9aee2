"""This machine's addresses. Finding them sends nothing."""

import fcntl
import socket
import struct
from collections.abc import Iterable

from jaxcomm.core.errors import UsageError

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def address_of(interface: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            known = ", ".join(name for _, name in socket.if_nameindex())
            problem = f"{socket.gethostname()} has no IPv4 address there; it has {known}"
            raise UsageError(f"--interface {interface}: {problem}") from None
    return socket.inet_ntoa(answer[20:24])


def address_towards(hosts: Iterable[str]) -> str:
    """That of the route to the first host that is not this machine's loopback."""
    for host in hosts:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((host.rpartition("@")[2], 9))
            except (OSError, UnicodeError):
                continue
            if not (own := str(probe.getsockname()[0])).startswith("127."):
                return own
    return LOOPBACK


def is_this_machine(host: str) -> bool:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((host.rpartition("@")[2], 0))
        except (OSError, UnicodeError, TypeError):
            return False
    return True
