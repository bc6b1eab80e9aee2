"""What a burn's records say of the cards."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxcomm.checks.burn import health, judge
from jaxcomm.checks.burn.events import MOST_SAMPLES, Remeasured, Steadiness, Tally
from jaxcomm.checks.programs import number_types
from jaxcomm.checks.programs.burn import ledger, products
from jaxcomm.checks.programs.cards import Checked
from jaxcomm.core import platforms
from jaxcomm.core.causes import finding
from jaxcomm.core.events import Breakdown, Device, Outcome, Phase, Sample, Trial
from jaxcomm.core.node import Gpu, Machine, Node
from jaxcomm.core.report import Report, Result
from jaxcomm.core.speed import share_of_speed, shares_of_usual
from jaxcomm.core.task import Task
from jaxcomm.node.events import Reading
from jaxcomm.reports.merge import merge

CARD = Gpu("NVIDIA H100", pcie_width=16, pcie_width_max=16, pcie_generation=5, pcie_replays=3)
CARD = replace(CARD, ecc_corrected=0, ecc_uncorrected=0, remapped_rows=0, nvlink_crc_errors=0)
CARD = replace(CARD, nvlink_recoveries=0, nvlink_replays=0, sm_clock_max_mhz=1980)
LOADED = {0: 9, 1: 9}  # until when
NODE = Node(gpus=(replace(CARD, index=0), replace(CARD, index=1)))


def test_any_flipped_bit_of_a_product_shows(monkeypatch):
    a, b, checksums = products.operands(number_types.FLOAT32, 16, np.uint32([7]))
    right = np.asarray(products.product(number_types.FLOAT32, a, b))
    monkeypatch.setattr(products, "product", lambda kind, values, _: values)
    count = jax.jit(
        lambda values: products.count_if_right(number_types.FLOAT32, values, b, checksums, 0)
    )
    assert count(right) == 1
    for place in np.random.default_rng(0).choice(np.flatnonzero(right), 8):
        for bit in range(32):
            wrong = right.copy()
            wrong.view(np.uint32).flat[place] ^= np.uint32(1 << bit)
            assert count(wrong) == 0


def test_no_type_can_round_or_overflow_at_the_largest_size():
    exact_to = {np.float32: 2**24, np.int32: 2**31, np.float64: 2**31}
    for kind in number_types.TYPES:
        assert kind.largest**2 * products.LARGEST_SIDE < exact_to[kind.result]
        whole = np.arange(-kind.largest, kind.largest + 1)
        assert (whole.astype(kind.operands).astype(int) == whole).all()


def blame(wrong, *more, check="burn.products", floor=None, **marks):
    tallies = [
        Tally(check, "bfloat16", d, 100, n, 1.0, 2.0, "", (1 + d) * 1e12, **marks)
        for d, n in enumerate(wrong)
    ]
    trial = Trial(Task(check, (tuple(range(len(wrong))),)), (Outcome((*tallies, *more)),))
    devices = tuple(Device(CARD.name, n) for n in range(len(wrong)))
    machine = Machine(platforms.CUDA, devices, Node(gpus=(CARD,) * len(wrong)))
    _, findings, _ = judge.judge([check], [trial], machine, lambda *_: "", floor)
    return [(found.cause, found.devices, found.suspects) for found in findings]


def test_a_card_is_accused_only_where_software_cannot_explain_it():
    assert blame([0, 1, 0]) == [("wrong-result", (1,), ())]
    assert blame([3]) == [("wrong-result", (0,), ())]
    assert blame([100]) == [("wrong-result", (), (0,))]
    assert blame([100, 100]) == [("wrong-result", (), (0, 1))]
    assert blame([0, 5], check="burn.collectives", joint=True) == [("wrong-result", (), (0, 1))]
    assert blame([3], check="burn.kernels") == [("wrong-result", (), (0,))]  # on a rare operand
    assert blame([100], physical=True) == [("wrong-result", (0,), ())]
    assert blame([100, 0, 100]) == [("wrong-result", (0,), ()), ("wrong-result", (2,), ())]


def test_a_starved_burn_gives_no_verdict_and_holds_no_card_to_a_floor():
    starved, steady = Steadiness(False, True, 9, 40.0), Steadiness(True, True, 1, 3.0)
    assert blame([0], starved, floor="5") == [("not-measured", (), ())]
    assert blame([0], steady, floor="5") == [("slow", (0,), ())]


@pytest.mark.parametrize(
    ("batches", "speeds"),
    [
        ([(9, 9), (0.25, 0.25)], [4, 4]),
        ([(0.25, 0.25), (0.25, 3.75)], [4, 0.5]),
        ([(4, 4)], [0.25, 0.25]),
    ],
    ids=["the host stalls", "one card stalls", "all are slow"],
)
def test_a_pause_of_the_host_lowers_no_speed(batches, speeds):
    book = ledger.Ledger(lambda _: None, (0, 1), 60)
    book.begin()
    for batch in batches:
        book.add("c", "w", [Checked(d, 1, 0, "", 1.0, seconds) for d, seconds in enumerate(batch)])
    assert list(book.speeds("c", "w").values()) == speeds


def test_shared_work_that_a_bad_card_spoils_accuses_no_other():
    spoiled = (Tally("burn.collectives", "collectives", d, 9, 1, 1, 1, joint=True) for d in (0, 1))
    assert blame([0, 5], *spoiled) == [("wrong-result", (1,), ())]


def test_each_card_must_reach_its_floor():
    assert blame([0, 0], floor="1") == []
    assert blame([0, 0], floor="H100=1.5") == [("slow", (0,), ())]
    assert blame([0, 0], floor="A100=1") == [("not-measured", (), ())]


def test_a_straggler_must_be_slow_again():
    assert blame([0, 0], Remeasured(0, 1, "bfloat16", 0.97)) == []
    assert blame([0, 0], Remeasured(0, 1, "bfloat16", 0.5)) == [("slow", (0,), ())]


def test_neither_a_lucky_run_of_the_other_nor_unlucky_ones_of_its_own_make_a_straggler():
    assert share_of_speed([10, 10, 10, 10], [10, 30, 10, 10]) == 1
    assert share_of_speed([4, 10, 3, 5], [10, 10, 10, 10]) == 1
    assert share_of_speed([5, 5, 4, 5], [10, 3, 10, 10]) == 0.5


def test_a_long_burn_keeps_few_samples(monkeypatch):
    events, now = [], [1.0]
    monkeypatch.setattr(ledger.time, "monotonic", lambda: now[0])
    book = ledger.Ledger(events.append, (0,), 5000)
    book.begin()
    for _ in range(5000):
        now[0] += 1
        book.add("burn.products", "int8", [Checked(0, 1, 0, "", 1e9, 1.0)])
        book.report_if_due()
    assert sum(isinstance(event, Sample) for event in events) == MOST_SAMPLES
    assert len(events) < 3 * MOST_SAMPLES


def of_health(after=(), during=()):
    usual = {"temperature": 70, "pcie_width": 16, "pcie_generation": 5, "xids": ()}
    readings = [
        Reading(device, at, **usual | (dict(during) if device else {}))
        for at in range(1, 6)
        for device in (0, 1)
    ]
    # An idle card may slow its link.
    gpus = (NODE.gpus[0], replace(NODE.gpus[1], pcie_generation=1, **dict(after)))
    result, findings, _ = health.judge(
        NODE, Outcome((Node(gpus=gpus),)), Outcome(tuple(readings)), LOADED
    )
    return result.status, [(found.cause, found.devices) for found in findings]


@pytest.mark.parametrize(
    ("after", "during", "status", "cause"),
    [
        ({"ecc_uncorrected": 1}, {}, "fail", "ecc-error"),
        ({"ecc_corrected": 5000}, {}, "warn", "ecc-error"),
        ({"pcie_replays": 50_000}, {}, "warn", "pcie-degraded"),
        ({"remapped_rows": 1}, {}, "warn", "ecc-error"),
        ({"pcie_replays": 900}, {}, "warn", "pcie-degraded"),
        ({"nvlink_crc_errors": 10**5}, {}, "warn", "nvlink-error"),
        ({"nvlink_recoveries": 1}, {}, "warn", "nvlink-error"),
        ({}, {"clock": 510}, "warn", "gpu-throttled"),
        ({"lost": "GPU is lost"}, {}, "fail", "gpu-lost"),
        ({}, {"pcie_width": 8}, "warn", "pcie-degraded"),
        ({}, {"pcie_generation": 3}, "warn", "pcie-degraded"),
        ({}, {"slowdowns": ("thermal slowdown",), "slow_polls": 1}, "warn", "gpu-throttled"),
        ({}, {"xids": (79,)}, "fail", "gpu-lost"),
        ({}, {"xids": (158,)}, "fail", "gpu-needs-reset"),
        ({}, {"xids": (31,)}, "warn", "illegal-memory-access"),
        ({}, {"xids": (999,)}, "warn", "runtime-error"),
        ({"reset_required": None}, {"xids": (145,)}, "warn", "nvlink-error"),
    ],
)
def test_what_the_load_brings_out_is_told_of_its_card(after, during, status, cause):
    assert of_health(after, during) == (status, [(cause, (1,))])


def test_the_recovery_action_decides_on_an_xid_of_nvlink():
    assert of_health({"reset_required": False}, {"xids": (145, 63)})[0] == "pass"
    status, found = of_health({"reset_required": True}, {"xids": (145,)})
    assert (status, found[0]) == ("fail", ("nvlink-error", (1,)))


def test_a_few_corrected_errors_and_replays_are_healthy():
    assert of_health({"ecc_corrected": 2, "pcie_replays": 9, "utilization": 99}) == ("pass", [])


def test_cards_that_could_not_be_read_do_not_pass():
    assert health.judge(NODE, None, Outcome(), LOADED)[0].status == "skip"


@pytest.mark.parametrize("ending", [None, Breakdown("hang", "", Phase("ask NVML", "run", (1,)))])
def test_a_driver_that_is_gone_after_the_load_fails(ending):
    after = Outcome((NODE if ending else Node(),), ending)
    result, (found,), _ = health.judge(NODE, after, Outcome((Reading(0, 1),)), LOADED)
    assert (result.status, found.cause) == ("fail", "driver-unavailable")


def test_several_slow_cards_do_not_hide_each_other():
    shares = shares_of_usual(dict(enumerate([1, 1, 1, 1, 1, 3, 3, 3])))
    assert [device for device, share in shares.items() if share < 0.8] == [0, 1, 2, 3, 4]


def test_a_node_whose_cards_are_slow_alike_is_named_and_all_speeds_are_kept():
    def node(speed):
        result = Result("burn.speed", "pass", facts={"FLOP/s": {"int8": {"0": speed, "1": speed}}})
        devices = (Device("H100", 0), Device("H100", 1))
        return Report(command="burn", platform="gpu", devices=devices, results=(result,))

    merged = merge({"a": node(100), "b": node(50), "c": node(97)})
    assert [found.summary for found in merged.findings] == [
        "b computes int8 at 50% of the usual speed"
    ]
    assert merged.results[-1].facts["FLOP/s"]["int8"]["3"] == 50


def test_a_slowed_second_now_and_then_is_no_throttling():
    rare = {"slowdowns": ("power brake",), "polls": 36, "slow_polls": 1}
    assert of_health(during=rare) == ("pass", [])


def test_a_link_that_slows_once_its_own_model_is_idle_is_healthy():
    idle = Reading(1, 8, pcie_width=16, pcie_generation=1)
    busy = (Reading(device, 3, pcie_width=16, pcie_generation=5) for device in (0, 1))
    _, findings, _ = health.judge(NODE, Outcome((NODE,)), Outcome((*busy, idle)), {0: 9, 1: 4})
    assert findings == []


def test_the_operands_of_a_product_are_unrelated():
    seed = np.uint32([1487634888])  # with which they once were one sequence at two offsets
    a, b, _ = products.operands(number_types.FLOAT32, 1024, seed)
    assert np.abs(np.asarray(a @ b.T)).max() < 6 * 1024**0.5 * np.var(np.asarray(a))


def test_an_experiment_replaces_only_the_finding_whose_suspect_it_names():
    first, second = (finding("wrong-result", "", suspects=each) for each in ((0, 1), (2, 3)))
    link, busy = (
        finding("wrong-result", "", links=((0, 1),)),
        finding("gpu-busy", "", "warn", devices=(2,)),
    )
    assert judge.with_experiments([first, second], [link, busy]) == [second, link, busy]
