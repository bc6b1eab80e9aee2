"""Blame and advice, from literal histories."""

from itertools import combinations

from jaxcomm.core.causes import finding
from jaxcomm.core.events import Device
from jaxcomm.core.machine import Machine
from jaxcomm.core.node import Gpu, Host, Node, PciGpu
from jaxcomm.core.platforms import CUDA
from jaxcomm.core.task import Task
from jaxcomm.diagnosis.advice import CureAttempt, add_cure_advice
from jaxcomm.diagnosis.blame import blame
from jaxcomm.diagnosis.observations import Observation
from jaxcomm.diagnosis.remedies import remedies


def on(*devices, cause=None):
    return Observation(Task("collective.all-reduce", (devices,)), devices, cause)


def pairs(count, but=()):
    return [on(*pair) for pair in combinations(range(count), 2) if pair not in but]


def culprits(history, count=4):
    return [part for attribution in blame(history, count) for part in attribution.culprits]


def test_one_crash_accuses_nobody_and_a_second_does():
    history = [*pairs(4, but=[(1, 2)]), on(1, 2, cause="crash")]
    assert culprits(history) == []
    assert culprits([*history, on(1, 2, cause="crash")]) == [(1, 2)]


def test_a_flaky_link_is_accused_only_after_three_failures():
    history = [*pairs(4), on(1, 2, cause="crash"), on(1, 2, cause="crash")]
    assert culprits(history) == []
    assert culprits([*history, on(1, 2, cause="crash")]) == [(1, 2)]


def test_flaky_links_that_share_a_device_are_not_accused():
    history = [*pairs(5), on(1, 2, cause="crash"), *(on(1, 3, cause="crash") for _ in "abc")]
    (attribution,) = blame(history, 5)
    assert (attribution.culprits, attribution.suspects) == ((), ((1,), (1, 2), (1, 3)))


def test_a_device_with_two_bad_links_is_a_suspect_and_with_three_the_culprit():
    def history(count):
        bad = [(0, other) for other in range(1, count)]
        return [*pairs(count, but=bad), *(on(*pair, cause="hang") for pair in bad * 2)]

    assert culprits(history(3), 3) == []
    assert culprits(history(4), 4) == [(0,)]


def test_the_p2p_level_tried_is_the_one_just_below_the_links_distance():
    def levels(distance):
        return [str(remedy) for remedy in remedies({}, distance) if "LEVEL" in str(remedy)]

    assert levels("SYS") == ["export NCCL_P2P_LEVEL=PHB"]
    assert levels("NVLink") == []


def test_the_lasting_fix_comes_from_the_hosts_evidence():
    history = [*pairs(3, but=[(0, 1)]), on(0, 1, cause="hang"), on(0, 1, cause="hang")]
    (attribution,) = blame(history, 3)
    cards = [
        PciGpu(f"gpu{n}", acs_redirecting=(f"bridge{n}",), iommu="translating") for n in range(3)
    ]
    devices = tuple(Device("A6000", n, pci_address=f"gpu{n}") for n in range(3))
    gpus = tuple(Gpu("A6000", f"GPU-{n}") for n in range(3))
    machine = Machine(CUDA, devices, Node(gpus=gpus, host=Host(tuple(cards), shm_free_mib=64)))
    advice = add_cure_advice(
        finding("hang", ""), attribution, CureAttempt(), [attribution], history, machine
    ).advice
    assert "ACS, which is on at bridge0, bridge1;" in advice
    assert "iommu=pt" in advice and "/dev/shm, which has 64 MiB" in advice
    assert advice.endswith("export CUDA_VISIBLE_DEVICES=GPU-0,GPU-2")
