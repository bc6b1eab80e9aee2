"""Slow nodes and links, and NCCL's way between nodes."""

import itertools

import pytest

from jaxcomm.cluster import speeds
from jaxcomm.core.events import Measurement, Outcome, Trial
from jaxcomm.core.node import Host
from jaxcomm.core.report import NodeSummary, Report
from jaxcomm.core.task import Task


@pytest.mark.parametrize(
    ("size", "slow", "said"),
    [
        (4, None, []),
        (3, {2}, ["the link between n0 and n2, the link between n1 and n2 are slow"]),
        (4, {2}, ["node n2 is slow"]),
        (6, {1, 4}, ["the link between n1 and n4 is slow"]),
    ],
)
def test_the_slow_part_is_named(size, slow, said):
    nodes = [NodeSummary(f"n{n}", "pass", "", (n,)) for n in range(size)]
    trials = []
    for pair in itertools.combinations(range(size), 2):
        seconds = 5.0 if slow and slow <= set(pair) else 1.0
        sent = Measurement("send", "gloo", pair, 1 << 20, seconds, seconds, 0)
        trials.append(Trial(Task("p2p.timed-nodes", (pair[:1], pair[1:])), (Outcome((sent,)),)))
    found = speeds.of_slow_links(speeds.between_nodes(trials, nodes, 0.5), nodes)
    assert [each.summary for each in found] == said


@pytest.mark.parametrize(
    ("infiniband", "path", "named"),
    [(True, "Socket", ["a"]), (True, "IB", []), (False, "Socket", [])],
)
def test_sockets_are_a_fault_only_beside_infiniband(infiniband, path, named):
    log = f"a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/{path}/0"
    trial = Trial(Task("p2p.nodes", ((0,), (1,))), (Outcome(log=log),))
    assert speeds.on_sockets(trial, {"a": Report(host=Host(has_infiniband=infiniband))}) == named


def test_slow_nodes_do_not_hide_each_other_and_a_quick_remeasurement_clears_a_link():
    def sent(pair, size, seconds):
        event = Measurement("send", "NCCL", pair, size, seconds, seconds, 0)
        return Trial(Task("p2p.timed-nodes", (pair[:1], pair[1:])), (Outcome((event,)),))

    nodes = [NodeSummary(f"n{n}", "pass", "", (n,)) for n in range(6)]
    pairs = itertools.combinations(range(6), 2)
    trials = [sent(pair, 1, 10 if {4, 5} & set(pair) or pair == (0, 1) else 1) for pair in pairs]
    measured = speeds.between_nodes([*trials, sent((0, 1), 8, 8)], nodes, 0.5)
    assert sorted(found.nodes for found in speeds.of_slow_links(measured, nodes)) == [
        ("n4",),
        ("n5",),
    ]


@pytest.mark.parametrize(("seconds", "slow"), [(0.1, []), (1.0, []), (5.0, [(0, 1)])])
def test_a_pair_that_is_alone_of_its_kind_is_held_against_its_ends_other_links(seconds, slow):
    nodes = [NodeSummary(f"n{n}", "pass", "", (n,), {"devices": k}) for n, k in enumerate("AAB")]
    trials = []
    for pair, took in {(0, 1): seconds, (0, 2): 1.0, (1, 2): 1.0}.items():
        sent = Measurement("send", "gloo", pair, 1 << 20, took, took, 0)
        trials.append(Trial(Task("p2p.timed-nodes", (pair[:1], pair[1:])), (Outcome((sent,)),)))
    assert [each.link for each in speeds.between_nodes(trials, nodes, 0.5) if each.is_slow] == slow
    assert speeds.not_compared(nodes) == [
        "Whether all links of n2 are slow alike: no other node has those devices."
    ]
