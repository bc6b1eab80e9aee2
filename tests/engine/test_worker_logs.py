"""What the supervisor reads in a worker's log, in the wordings of several releases."""

import pytest

from jaxcomm.diagnosis import evidence
from jaxcomm.diagnosis.advice import remedies
from jaxcomm.engine import worker_logs
from jaxcomm.engine.process import Excerpt

INFO = "gpu7:41:77 [0] NCCL INFO "
VERSION = INFO + "NCCL version 2.27.7+cuda12.9"
START = INFO + "ncclCommInitRankConfig comm {} rank 0 nranks 2 cudaDev 0 commId 0x1 - Init START"
COMPLETE = START.replace("START", "COMPLETE")
STUCK = "E0101 rendezvous.cc:108] This thread has been waiting for `{}` for 10 seconds and may be stuck."  # noqa: E501
UNSTUCK = "E0101 rendezvous.cc:130] This thread is unstuck waiting for `{}` after 12s."
OLD_UNSTUCK = "E0101 rendezvous.cc:39] Thread is unstuck! Warning above was a false-positive."
CLIQUE = "[0] [rank=0] Initialize clique: devices=2:[0,1]"


@pytest.mark.parametrize(
    ("lines", "starting"),
    [
        ([], False),
        ([VERSION], True),
        ([VERSION, START.format("0xa"), COMPLETE.format("0xa")], False),
        ([START.format("0xa"), START.format("0xb"), COMPLETE.format("0xb")], True),
        ([STUCK.format(CLIQUE)], True),
        ([STUCK.format(CLIQUE), UNSTUCK.format(CLIQUE)], False),
        ([STUCK.format(CLIQUE), STUCK.format("other"), UNSTUCK.format("other")], True),
        ([STUCK.format("initialize clique for rank 0"), OLD_UNSTUCK], False),
        ([STUCK.format("first call to collective operation")], False),
    ],
)
def test_whether_a_communicator_is_still_being_created(lines, starting):
    assert worker_logs.is_starting_nccl("\n".join(lines)) == starting


def test_the_end_of_a_start_is_not_lost_in_a_long_log():
    chatter = f"{INFO}Channel 00/24 : 0 1 2 3\n" * 1000
    text = f"{VERSION}\n{START.format('0xa')}\n{chatter}{COMPLETE.format('0xa')}\n{chatter}"
    log = Excerpt()
    for start in range(0, len(text), 7):
        log.add(text[start : start + 7].encode())
    assert "COMPLETE" not in log.text() and len(log.milestones) == 3
    assert not worker_logs.is_starting_nccl("\n".join(log.milestones))


@pytest.mark.parametrize(
    "line",
    [
        "platform_util.cc:279] Failed to create stream executor for device CUDA:1: : no room",
        "platform_util.cc:199] unable to create StreamExecutor for CUDA:1: no room",
    ],
)
def test_why_xla_dropped_a_gpu(line):
    assert [worker_logs.why_dropped(line, ordinal) for ordinal in (0, 1)] == ["", "no room"]


def test_nccls_notices_are_quoted_like_its_warnings():
    log = "gpu7:41:77 [0] init.cc:9 NCCL ATTN the link is degraded\n" + f"{INFO}chatter\n" * 9
    assert "  NCCL ATTN the link is degraded" in evidence.log_lines(log)


def test_the_setting_that_nccl_suggests_is_tried_first():
    said = "nvls.cc:376 NCCL WARN Failed to bind.\nDisable NVLS (NCCL_NVLS_ENABLE=0) if you wish"
    first = remedies({}, None, said)[0]
    assert (str(first), first.slows_only_collectives) == ("export NCCL_NVLS_ENABLE=0", True)


def test_cupys_lack_of_memory_is_known_without_the_name_of_its_module():
    raised = "OutOfMemoryError: Out of memory allocating 16,777,216 bytes (allocated so far: 0)."
    assert worker_logs.recognise(raised, "")[0] == "out-of-memory"
