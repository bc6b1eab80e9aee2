"""Interprets the messages of JAX, XLA, CUDA and NCCL in a worker's log, using the log rules."""

import functools
import re

from jaxcomm.core import causes
from jaxcomm.explain.line_filter import scan_text
from jaxcomm.explain.rules import RULES


@functools.lru_cache(maxsize=256)
def recognise(exception: str, log: str) -> tuple[str, str] | None:
    """Returns the cause that the exception or the log shows, and the text that shows it."""
    raised, logged = scan_text(exception).proofs, scan_text(log).proofs
    for cause in (rule.cause for rule in RULES if not causes.of(rule.cause).ignored_in_workers):
        if clues := raised.get(cause) or (
            not causes.of(cause).only_if_raised and logged.get(cause)
        ):
            return cause, clues[0].text
    return None


def dooms_the_launch(log: str) -> bool:
    """Tells whether XLA refused some devices, so that the others will wait for them for ever."""
    return _words("mixed-gpu-models", log) is not None


@functools.lru_cache(maxsize=256)
def _words(cause: str, log: str) -> str | None:
    return next((clue.text for clue in scan_text(log).proofs.get(cause, ())), None)


def speaks_of_memory(log: str) -> bool:
    """Tells whether a GPU allocation failed, even if the program recovered."""
    clues = scan_text(log)
    return "out-of-memory" in (*clues.proofs, *clues.hints)


def nccl_warnings(log: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"NCCL (?:WARN|ATTN) .*", log)))


def is_starting_nccl(log: str) -> bool:
    """Tells whether NCCL's or XLA's log shows a communicator that is still being created."""
    starting: set[str] = set()
    for communicator, step in re.findall(r" comm (0x\w+) rank .* - Init (START|COMPLETE)", log):
        (starting.add if step == "START" else starting.discard)(communicator)
    # Between its version and its first START, NCCL loads its kernels, which can take a minute.
    if starting or ("NCCL version " in log and " - Init COMPLETE" not in log):
        return True
    awaited: list[str] = []
    for line in log.splitlines():
        if stuck := re.search(r"waiting for (?:`(.*)`)?.* may be stuck", line):
            awaited.append(stuck[1] or "")
        elif "is unstuck" in line and awaited:  # older releases do not say from what
            awaited.remove(next((name for name in awaited if name in line), awaited[-1]))
    return any("initialize clique" in name.lower() for name in awaited)


def why_dropped(log: str, ordinal: int) -> str:
    """Returns XLA's reason for going on without a GPU, or an empty string if it gave none."""
    failure = r"(?:Failed to create stream executor for device|unable to create StreamExecutor for)"
    return next(iter(re.findall(rf"{failure} CUDA:{ordinal}:[: ]*(.*)", log)), "")


def nccl_paths(log: str) -> list[str]:
    """Returns how NCCL connected the ranks: P2P, SHM or NET, each with its mechanism."""
    return sorted(set(re.findall(r"NCCL INFO Channel .{0,80} via ((?:P2P|SHM|NET)/\w+)", log)))


def takes_sockets(log: str) -> bool:
    """Tells whether a channel uses sockets. With NVLink, NCCL may pick them but never use them."""
    return "NET/Socket" in nccl_paths(log)


def plugin_error(log: str) -> str | None:
    """Returns why JAX's CUDA plugin did not start: a version mismatch, or its last exception."""
    _, found, rest = log.partition("Jax plugin configuration error")
    errors = re.findall(r"^[\w.]*(?:Error|Exception): .*", rest, re.M) if found else []
    return _words("jax-plugin-mismatch", log) or (errors[-1] if errors else None)
