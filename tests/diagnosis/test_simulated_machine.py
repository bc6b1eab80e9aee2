"""The whole diagnosis, from the plan to the findings, on a simulated machine."""

import os
from itertools import combinations

import pytest

from jaxcomm.core.causes import finding
from jaxcomm.core.platforms import CPU
from jaxcomm.node.rules.vetting import HostResults
from tests.stand_ins.simulated_machine import Defect, SimulatedMachine

CAUSES = ("wrong-result", "hang", "crash")
SMALL = ("collective.all-reduce", "copy.pairs")
NO_P2P = ("NCCL_P2P_DISABLE", "1")


@pytest.fixture(autouse=True)
def without_the_users_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("NCCL_", "XLA_"))]:
        monkeypatch.delenv(name)


def blamed(report):
    return sorted(
        (finding.cause, part)
        for finding in report.findings
        for part in (*((device,) for device in finding.devices), *finding.links)
    )


def parts(size):
    return [*combinations(range(size), 1), *combinations(range(size), 2)]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("level", ["quick", "full"])
def test_a_healthy_machine_passes_without_an_experiment(size, level):
    machine = SimulatedMachine(size)
    report = machine.check(level=level)
    assert (report.verdict, report.findings) == ("pass", ())
    assert {task.purpose for task in machine.tasks} == {"check"}


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("size", [3, 4, 8])
def test_every_single_device_or_link_is_named_and_nothing_else(size, cause):
    for part in parts(size):
        report = SimulatedMachine(size, Defect(cause, part)).check()
        assert (report.verdict, blamed(report)) == ("fail", [(cause, part)])
        assert [finding.cure for finding in report.findings] == [None]


def test_damage_that_spreads_to_every_device_is_traced_to_its_source():
    for part in parts(4):
        report = SimulatedMachine(4, Defect("wrong-result", part, spreads=True)).check()
        assert blamed(report) == [("wrong-result", part)]


@pytest.mark.parametrize("got", ["nan", "7"])
@pytest.mark.parametrize(
    "checks", [("shard.*", "ordinal.train-step"), ("shard.bfloat16",), ("*large*",)]
)
def test_a_card_that_spoils_one_kind_of_work_is_named_and_not_the_compiler(checks, got):
    defect = Defect("wrong-result", (2,), spreads=True, checks=checks, got=got)
    chosen = ("shard.data", "shard.bfloat16", "collective.large-all-reduce")
    assert blamed(SimulatedMachine(4, defect).check(*chosen)) == [("wrong-result", (2,))]


def test_of_two_cards_the_one_that_spoils_large_work_is_named_and_not_their_link():
    defect = Defect("wrong-result", (1,), checks=("p2p.*", "ordinal.large"))
    assert blamed(SimulatedMachine(2, defect).check("p2p.*")) == [("wrong-result", (1,))]


@pytest.mark.parametrize("models", [["H100"] * 2, ["H100"] * 4, ["A100", "A10"]])
@pytest.mark.parametrize("check", ["copy.pairs", "p2p.pairs", "pipeline.two-stages"])
def test_a_bad_cell_that_only_a_transfer_meets_is_blamed_on_its_card(check, models):
    on_the_link = Defect("wrong-result", (0, 1), checks=(check,), got="nan")
    cell = Defect("wrong-result", (1,), checks=(), in_memory=2 << 30, physical=True)
    for defects, part in (([on_the_link, cell], (1,)), ([on_the_link], (0, 1))):
        machine = SimulatedMachine(len(models), *defects, models=models)
        report = machine.check(check, "ordinal.memory", level="full")
        named = [part for cause, part in blamed(report) if cause == "wrong-result"]
        is_decidable = cell in defects or check != "pipeline.two-stages" or models[2:]
        assert named == [part] * bool(is_decidable)


@pytest.mark.parametrize(
    ("models", "bad"),
    [(["A100", "A100", "A10"], [1]), (["A100", "A800", "A10", "A10"], [1]), (["H100"] * 4, [1, 2])],
)
def test_a_card_that_fails_the_test_of_memory_gets_a_control_beyond_its_link(models, bad):
    on_the_link = Defect("wrong-result", (1, 2), checks=("copy.pairs",), got="nan")
    cells = [Defect("wrong-result", (n,), checks=(), in_memory=2 << 30, physical=True) for n in bad]
    machine = SimulatedMachine(len(models), on_the_link, *cells, models=models)
    report = machine.check("copy.pairs", "ordinal.memory", level="full")
    named = [part for cause, part in blamed(report) if cause == "wrong-result"]
    assert sorted(named) == [(n,) for n in bad]


def test_a_card_that_only_an_experiment_found_gets_a_rerun_that_reaches_its_bad_cell():
    on_the_link = Defect("wrong-result", (0, 1), checks=("copy.pairs",), got="nan")
    cells = [
        Defect("wrong-result", (n,), checks=(), in_memory=2 << 30, physical=True) for n in (0, 1, 2)
    ]
    report = SimulatedMachine(4, on_the_link, *cells).check("copy.pairs")
    (found,) = (each for each in report.findings if each.devices == (2,))
    assert found.rerun.startswith("jaxcomm burn 120s --only burn.memory")


def test_memory_is_tested_further_if_a_later_failure_took_more():
    early = Defect("wrong-result", (0, 1), checks=("copy.pairs",), taken=1 << 30)
    late = Defect("wrong-result", (0, 1), checks=("pipeline.1f1b",))
    cell = Defect("wrong-result", (1,), checks=(), in_memory=2 << 30, physical=True)
    machine = SimulatedMachine(4, early, late, cell)
    report = machine.check("copy.pairs", "pipeline.1f1b", deadline=1000)
    assert [task.taken >> 30 for task in machine.tasks if task.taken][:4] == [1, 1, 3, 3]
    assert ("wrong-result", (1,)) in blamed(report)


def test_a_bad_cell_beyond_the_planned_test_is_not_called_intermittent():
    on_the_link = Defect("wrong-result", (0, 1), checks=("copy.pairs",))
    cell = Defect("wrong-result", (1,), checks=(), in_memory=2 << 30, physical=True)
    report = SimulatedMachine(4, on_the_link, cell).check(
        "copy.pairs", "ordinal.memory", level="full"
    )
    assert blamed(report) == [("wrong-result", (1,))]
    assert "intermittent" not in str(report.findings)


def test_software_that_fails_every_large_test_of_memory_accuses_no_part():
    on_the_link = Defect("wrong-result", (0, 1), checks=("copy.pairs",))
    bug = [Defect("wrong-result", (n,), checks=(), in_memory=2 << 30) for n in range(4)]
    report = SimulatedMachine(4, on_the_link, *bug).check(
        "copy.pairs", "ordinal.memory", level="full"
    )
    assert not [each for each in report.findings if each.devices or each.links]


def first_caught(size, defect, seed):
    """The report of the first run that the defect shows in."""
    machine = SimulatedMachine(size, defect, seed=seed)
    return next(r for r in (machine.check() for _ in range(200)) if r.verdict == "fail")


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("rate", [0.03, 0.3, 0.8])
@pytest.mark.parametrize(("part", "fewest"), [((1,), 1), ((2,), 2), ((0, 3), 2)])
def test_a_part_that_fails_now_and_then_is_named(part, fewest, rate, cause):
    defect = Defect(cause, part, spreads=True, rate=rate, fewest_devices=fewest)
    report = first_caught(4, defect, seed=0)
    assert blamed(report) == [(cause, part)]
    assert not report.findings[0].cure


@pytest.mark.parametrize("rate", [0.03, 0.3, 0.9])
@pytest.mark.parametrize("fewest", [1, 2])
def test_software_that_fails_now_and_then_gets_no_part_accused(fewest, rate):
    defect = Defect("wrong-result", (), spreads=True, rate=rate, fewest_devices=fewest)
    assert blamed(first_caught(4, defect, seed=0)) == []


def test_under_a_deadline_every_card_and_link_is_tried_before_the_other_train_steps():
    machine = SimulatedMachine(4)
    assert machine.check(deadline=500).verdict == "pass"
    order = list(dict.fromkeys(task.check for task in machine.tasks))
    assert order[:3] == ["ordinal.executable", "copy.pairs", "collective.all-reduce"]
    assert order.index("p2p.pairs") < order.index("shard.tensor")


def test_under_a_deadline_the_first_wrong_value_is_diagnosed_at_once():
    machine = SimulatedMachine(4, Defect("wrong-result", (1, 2)))
    machine.check(deadline=500)
    first_probe = next(n for n, task in enumerate(machine.tasks) if task.purpose == "probe")
    assert not any("shard" in task.check for task in machine.tasks[:first_probe])


@pytest.mark.parametrize("causes", [("hang", "wrong-result"), ("crash", "hang")])
def test_two_faults_apart_from_each_other_are_both_named(causes):
    for link in combinations(range(5), 2):
        for device in set(range(5)) - set(link):
            faults = [(causes[0], link), (causes[1], (device,))]
            report = SimulatedMachine(5, *(Defect(*fault) for fault in faults)).check()
            assert blamed(report) == sorted(faults)


def test_a_class_of_links_is_one_finding():
    links = ((0, 2), (0, 3), (1, 2), (1, 3))
    (found,) = SimulatedMachine(4, *(Defect("hang", link) for link in links)).check().findings
    assert found.links == links
    assert "every link between devices 0, 1 and devices 2, 3" in found.summary


def test_when_every_link_fails_none_is_singled_out():
    no_shm = ("NCCL_SHM_DISABLE", "1")
    defects = (Defect("wrong-result", link, (no_shm,)) for link in combinations(range(3), 2))
    (found,) = SimulatedMachine(3, *defects).check(*SMALL).findings
    assert (found.cause, found.devices, found.links) == ("wrong-result", (), ())
    assert "every link that was tried" in found.summary and (0, 2) in found.suspects
    assert found.cure.env == dict([no_shm])


def test_no_cure_is_made_up_for_two_faults():
    report = SimulatedMachine(5, Defect("crash", (0, 3)), Defect("wrong-result", (1,))).check(
        *SMALL
    )
    assert blamed(report) == [("crash", (0, 3)), ("wrong-result", (1,))]
    assert [found.cure for found in report.findings] == [None, None]
    said = " ".join(line for found in report.findings for line in (found.advice, *found.evidence))
    assert "No setting cures it. Tried: NCCL_CUMEM_HOST_ENABLE=0" in said
    assert "Leave out devices 1, 3" in said


@pytest.mark.parametrize("family", ["ordinal", "shard", "pipeline", "collective", "copy"])
def test_each_family_alone_names_a_bad_device(family):
    defect = Defect("wrong-result", (2,), spreads=family in ("shard", "pipeline", "collective"))
    assert blamed(SimulatedMachine(3, defect).check(f"{family}.*")) == [("wrong-result", (2,))]


@pytest.mark.parametrize(
    ("size", "only"), [(2, "copy.*"), (3, "collective.all-gather"), (4, "shard.data")]
)
def test_one_check_is_enough_to_name_a_link_and_not_its_ends(size, only):
    report = SimulatedMachine(size, Defect("wrong-result", (0, 1), got="nan")).check(only)
    assert blamed(report) == [("wrong-result", (0, 1))]


def test_when_every_device_fails_none_is_accused():
    report = SimulatedMachine(4, *(Defect("wrong-result", (n,)) for n in range(4))).check()
    assert (report.verdict, blamed(report)) == ("fail", [])


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cure_is_found_and_verified(cause):
    (found,) = SimulatedMachine(4, Defect(cause, (1, 2), (NO_P2P,))).check().findings
    assert (found.cure.env, found.cure.verified) == (dict([NO_P2P]), True)


def test_a_cheap_cure_is_preferred_to_one_that_turns_p2p_off():
    defect = Defect("wrong-result", (0, 1), (NO_P2P, ("NCCL_CUMEM_ENABLE", "0")))
    (found,) = SimulatedMachine(3, defect).check("*.permute").findings
    assert found.cure.env == {"NCCL_CUMEM_ENABLE": "0"}


@pytest.mark.parametrize("variable", ["NCCL_ALGO", "NCCL_IB_PKEY"])
def test_a_setting_of_the_users_can_be_the_cause(monkeypatch, variable):
    monkeypatch.setenv(variable, "7")
    report = SimulatedMachine(2, Defect("hang", (0, 1), ((variable, None),))).check("*.permute")
    cure = report.findings[0].cure
    assert (cure.env, cure.unset, cure.verified, cure.still_broken) == ({}, (variable,), True, ())
    assert report.environment[variable] == "7"


def test_a_cure_for_only_some_links_of_a_class_is_not_verified():
    curable = (Defect("wrong-result", link, (NO_P2P,)) for link in ((0, 3), (1, 2)))
    others = (Defect("wrong-result", link) for link in ((0, 2), (1, 3)))
    (found,) = SimulatedMachine(4, *curable, *others).check("collective.all-reduce").findings
    assert len(found.links) == 4 and not (found.cure and found.cure.verified)


def test_nccls_settings_are_not_tried_where_there_is_no_nccl():
    machine = SimulatedMachine(3, Defect("wrong-result", (0, 1)), platform=CPU)
    (found,) = machine.check().findings
    assert (found.links, "NCCL" in found.advice) == (((0, 1),), False)
    assert not any(task.changes for task in machine.tasks)


def test_the_mask_that_leaves_out_a_bad_card_leaves_out_a_lost_one_too():
    host = HostResults()
    host.add("host.gpus", [finding("gpu-lost", "GPU 1 is lost", devices=(1,))])
    report = SimulatedMachine(4, Defect("wrong-result", (3,))).check(host=host)
    assert report.findings[1].advice.endswith("export CUDA_VISIBLE_DEVICES=GPU-0,GPU-2")


def test_later_checks_keep_off_a_link_that_hangs():
    machine = SimulatedMachine(4, Defect("hang", (1, 2)))
    report = machine.check()
    planned = (task for task in machine.tasks if task.purpose == "check")
    on_links = (task for task in planned if not task.check.startswith("ordinal."))
    assert sum({1, 2} <= set(task.devices) for task in on_links) == 1
    assert "pass" not in {result.status for result in report.results if "shard" in result.id}


@pytest.mark.parametrize("name", ["API_KEY", "APIKEY", "AUTHTOKEN", "PASSWORD", "PASS", "SECRETS"])
def test_a_secret_stays_out_of_the_report_and_of_the_cures_tried(monkeypatch, name):
    monkeypatch.setenv(f"NCCL_{name}", "hunter2")
    text = SimulatedMachine(2, Defect("hang", (0, 1))).check("*.permute").to_json()
    assert "hunter2" not in text and name not in text


@pytest.mark.parametrize("size", [2, 4])
def test_nccl_is_the_one_culprit_of_all_that_is_wrong_through_xla_and_cupy(size):
    def causes(*checks, cured_by=()):
        defect = Defect(
            "wrong-result",
            (),
            cured_by,
            spreads=True,
            checks=checks,
            fewest_devices=size,
            got="nan",
        )
        machine = SimulatedMachine(size, defect)
        return [(found.cause, found.devices, found.links) for found in machine.check().findings]

    assert causes("shard.*", "collective.sizes*") == [("nccl-bug", (), ())]
    assert "nccl-bug" not in {cause for cause, *_ in causes("shard.*", "collective.sizes")}
    by_the_switch = causes("collective.sizes*", cured_by=(("NCCL_NVLS_ENABLE", "0"),))
    assert by_the_switch == [("wrong-result", (), ())]


BOTH_WAYS = ("pipeline.1f1b", "p2p.two-way", "collective.all-to-all")


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_a_hang_of_all_transfers_that_cross_is_nccls(size):
    report = SimulatedMachine(size, Defect("hang", (), checks=BOTH_WAYS)).check()
    assert [(found.cause, found.suspects) for found in report.findings] == [("nccl-bug", ())]
    assert "hangs, when it sends and receives in one group" in report.findings[0].summary


@pytest.mark.parametrize("part", [(0, 2), (1,)])
def test_a_hang_of_only_some_such_transfers_is_their_links_or_cards(part):
    report = SimulatedMachine(4, Defect("hang", part, checks=BOTH_WAYS)).check()
    assert blamed(report) == [("hang", part)]


def test_nccl_is_not_accused_where_a_link_may_be_at_fault():
    cured = Defect("hang", (0, 1), checks=BOTH_WAYS, cured_by=(NO_P2P,))
    assert [found.cause for found in SimulatedMachine(2, cured).check().findings] == ["hang"]
    now_and_then = Defect("hang", (0, 1), checks=("pipeline.*", "p2p.*"), rate=0.4)
    for seed in range(8):
        report = SimulatedMachine(2, now_and_then, seed=seed).check("pipeline.1f1b")
        assert "nccl-bug" not in [found.cause for found in report.findings]
