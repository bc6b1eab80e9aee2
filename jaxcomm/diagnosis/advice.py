"""The settings that may cure a failure, and the advice that reports which were tried.

The NCCL settings are from the page "Environment Variables" of NCCL's user guide.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core import causes
from jaxcomm.core.naming import mask_of
from jaxcomm.core.node import Machine
from jaxcomm.core.redaction import is_secret
from jaxcomm.core.report import Cure, Finding
from jaxcomm.core.task import EnvOverrides
from jaxcomm.core.text import assignment, name_devices, printable, some
from jaxcomm.core.topology import avoiding
from jaxcomm.diagnosis.blame import Attribution
from jaxcomm.diagnosis.observations import Observation

_SHM_MIB = 1000
# NCCL_P2P_LEVEL is the longest path on which P2P is still used. Each excludes the one before it.
_P2P_LEVELS = {
    "PHB": "no P2P between CPU sockets",
    "PXB": "no P2P through a CPU",
    "PIX": "P2P only below one PCIe switch",
    "NVL": "P2P only over NVLink",
}
_LEVEL_BELOW = {
    "SYS": "PHB",
    "NODE": "PXB",
    "PHB": "PXB",
    "PXB": "PIX",
    "PIX": "NVL",
    "BOARD": "NVL",
}
# These leave the data on the same links. Those that cost least come first.
_CHEAP = (
    ("NCCL_CUMEM_HOST_ENABLE", "0", "/dev/shm in place of cuMem host memory"),
    ("NCCL_CUMEM_ENABLE", "0", "NCCL's older allocator"),
    ("NCCL_PROTO", "^LL128", "without the protocol for middling sizes"),
    ("NCCL_NVLS_ENABLE", "0", "no reductions inside the NVSwitch"),
    ("NCCL_ALGO", "Ring", "only rings"),
    ("NCCL_PROTO", "Simple", "without the protocols for small and middling sizes"),
    ("NCCL_ALGO", "allreduce:tree", "trees in place of rings, for all-reduce"),
)
_COSTLY = (
    ("NCCL_P2P_DISABLE", "1", "no P2P at all, so traffic goes through host memory"),
    ("NCCL_SHM_DISABLE", "1", "sockets in place of shared memory"),
    ("NCCL_IB_DISABLE", "1", "sockets in place of InfiniBand"),
)
# Workers set these themselves, or they only choose what is logged.
_HARMLESS = ("NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "NCCL_RAS", "NCCL_COMM_ID")
_MOST_DROPPED = 8


@dataclass(frozen=True)
class Remedy:
    changes: EnvOverrides
    effect: str

    @property
    def is_nccls(self) -> bool:
        return self.changes[0][0].startswith("NCCL_")

    @property
    def slows_only_collectives(self) -> bool:
        return self.changes[0][0] in ("NCCL_NVLS_ENABLE", "NCCL_PROTO", "NCCL_ALGO")

    @property
    def spares_hardware(self) -> bool:
        return self.changes[0][0].startswith(("NCCL_NVLS", "NCCL_P2P", "NCCL_SHM", "NCCL_IB"))

    def __str__(self) -> str:
        """Returns the changes as a shell command."""
        return "; ".join(
            f"unset {shlex.quote(name)}" if value is None else f"export {assignment(name, value)}"
            for name, value in self.changes
        )


def remedies(user: Mapping[str, str], distance: str | None, warnings: str = "") -> list[Remedy]:
    """Returns the settings to try, in order. Those that NCCL's own `warnings` suggest go first.

    `distance` is the failing link's, if known: "NVLink", or a PCIe path such as "SYS".
    """

    def setting(rows: Iterable[tuple[str, str, str]]) -> list[Remedy]:
        return [
            Remedy(((name, new),), effect) for name, new, effect in rows if user.get(name) != new
        ]

    levels = [
        ("NCCL_P2P_LEVEL", level, effect)
        for level, effect in _P2P_LEVELS.items()
        if distance is None or _LEVEL_BELOW.get(distance) == level
    ]
    dropping = list(_dropping(user))[:_MOST_DROPPED]
    everything = [*setting(_CHEAP), *dropping, *setting(levels), *setting(_COSTLY)]
    return sorted(everything, key=lambda each: "{}={}".format(*each.changes[0]) not in warnings)


def _dropping(user: Mapping[str, str]) -> Iterator[Remedy]:
    for name, value in sorted(user.items()):
        if name.startswith("NCCL_") and not name.startswith(_HARMLESS) and not is_secret(name):
            # The effect is printed as a comment, which a line break would end.
            yield Remedy(((name, None),), printable(f"without your {assignment(name, value)}"))
    flags = user.get("XLA_FLAGS", "").split()
    for flag in flags:
        if flag.startswith("--") and "device_count" not in flag:
            rest = " ".join(other for other in flags if other != flag)
            yield Remedy((("XLA_FLAGS", rest or None),), f"without your {shlex.quote(flag)}")


@dataclass(frozen=True)
class CureAttempt:
    """What the search for a cure tried, and what it found."""

    tried: tuple[Remedy, ...] = ()
    remedy: Remedy | None = None  # with which the smallest failing task passed
    verified: bool = False
    still_broken: tuple[str, ...] = ()  # checks
    cost: tuple[float, float] | None = None  # GB/s without the remedy, and with it
    intermittent: bool = False
    cut_short: bool = False
    traded: str | None = None  # how a remedy made things worse
    wrong_on_cpu: bool | None = None


def add_cure_advice(
    found: Finding,
    attribution: Attribution,
    attempt: CureAttempt,
    attributions: Sequence[Attribution],
    observations: Sequence[Observation],
    machine: Machine,
) -> Finding:
    if found.cause == "nccl-bug" and attempt.remedy and attempt.remedy.spares_hardware:
        # Every order of the cards passes through the same switch, or the same kind of link.
        summary = (
            f"{found.summary}; the evidence cannot decide between it and the links or the switch"
        )
        cause = causes.of(attribution.failures[0].cause)
        found = replace(found, cause=cause.id, summary=summary, advice=cause.advice)
    guesses = [] if attempt.verified and found.cause == "hang" else [found.advice]
    advice = [*guesses, *_of_remedies(attempt)]
    of_links = not attribution.culprits or any(len(part) == 2 for part in attribution.culprits)
    if found.cause != "nccl-bug" and (attempt.remedy or of_links):
        advice += _lasting_fix(attribution, machine)
    if attribution.blames_a_card or (attribution.culprits and not attempt.verified):
        advice += _leaving_out(attributions, observations, machine)
    evidence = found.evidence
    if attempt.wrong_on_cpu is not None:
        verdict = (
            "wrong too: the bug is not the GPU backend's alone" if attempt.wrong_on_cpu else "right"
        )
        evidence += (f"on virtual CPU devices the same program is {verdict}",)
    return replace(found, advice="\n".join(advice), evidence=evidence, cure=_cure(attempt))


def _cure(attempt: CureAttempt) -> Cure | None:
    if attempt.remedy is None:
        return None
    changes = attempt.remedy.changes
    return Cure(
        env={name: value for name, value in changes if value is not None},
        verified=attempt.verified,
        unset=tuple(name for name, value in changes if value is None),
        still_broken=attempt.still_broken,
    )


def _of_remedies(attempt: CureAttempt) -> Iterator[str]:
    if remedy := attempt.remedy:
        proof = "the failing test passes with it and fails again without it"
        yield f"Cure, verified: {proof}." if attempt.verified else "A partial cure, not verified:"
        yield f"{remedy}  # {remedy.effect}"
        if attempt.still_broken:
            why = "; device_put ignores NCCL's settings" if remedy.is_nccls else ""
            yield f"Still broken with it: {some(attempt.still_broken)}{why}."
        if attempt.cost:
            yield "It changes a healthy link from {:.3g} to {:.3g} GB/s.".format(*attempt.cost)
        elif remedy.slows_only_collectives:
            yield "Its cost was not measured: it slows some collectives, and no single link."
    elif attempt.intermittent:
        yield "No cure can be proved, as the failure comes and goes. --soak measures how often."
    elif attempt.tried:
        settings = (str(remedy).removeprefix("export ") for remedy in attempt.tried)
        outcome = (
            "The search for a cure was cut short" if attempt.cut_short else "No setting cures it"
        )
        yield f"{outcome}. Tried: {some(settings, 20)}."
    if attempt.traded:
        yield f"Beware: {attempt.traded}."


def _lasting_fix(attribution: Attribution, machine: Machine) -> Iterator[str]:
    """Yields fixes for the host's usual causes of failed GPU traffic: ACS, IOMMU and /dev/shm."""
    host, parts = machine.node.host, attribution.culprits or attribution.suspects
    if not machine.platform.has_cards or host is None or attribution.cause == "compiler-bug":
        return
    addresses = {machine.devices[end].pci_address for part in parts for end in part}
    cards = [card for card in host.pci_gpus if card.address in addresses]
    reasons = []
    if not host.in_virtual_machine:
        if bridges := sorted({bridge for card in cards for bridge in card.acs_redirecting}):
            reasons.append(f"turn off ACS, which is on at {some(bridges)}")
        if any(card.iommu == "translating" for card in cards):
            reasons.append("boot with iommu=pt, as the IOMMU translates these GPUs' addresses")
        if any(card.acs_unknown for card in cards):
            reasons.append("run jaxcomm inventory as root, to see whether ACS is on")
    if host.shm_free_mib is not None and host.shm_free_mib < _SHM_MIB:
        reasons.append(f"enlarge /dev/shm, which has {host.shm_free_mib} MiB free")
    if reasons:
        yield f"For a lasting fix: {'; '.join(reasons)}."


def _leaving_out(
    attributions: Sequence[Attribution], observations: Sequence[Observation], machine: Machine
) -> Iterator[str]:
    everyone = tuple(range(len(machine.devices)))
    culprits = [part for attribution in attributions for part in attribution.culprits]
    culprits += [(device,) for device in machine.unusable]
    rest = max(avoiding(everyone, culprits), key=len, default=())
    if not rest:
        return
    on_the_rest = [s for s in observations if s.devices and set(s.devices) <= set(rest)]
    if any(observation.cause for observation in on_the_rest):
        return
    tried = dict.fromkeys(s.task.check for s in on_the_rest if s.task.purpose == "narrowed")
    proof = f"; {some(tried, 3)} passed on the rest" if tried else ""
    yield f"Leave out {name_devices(set(everyone) - set(rest))}{proof}."
    if machine.platform.has_cards:
        mask = machine.mask
        yield "export " + mask_of((machine.node.gpus[position] for position in rest), mask)
