"""The last line of a failure says what is wrong, and jaxcomm's own frames stay off the screen."""

from dataclasses import replace

import pytest

from jaxcomm.core.causes import finding
from jaxcomm.core.events import Breakdown, Phase
from jaxcomm.core.report import Cure, Report
from jaxcomm.diagnosis import evidence
from jaxcomm.reports.render import lines
from tests.command import ROOT, jaxcomm

HANG = finding("hang", "shard.data hangs", checks=("shard.data",))


def test_the_last_line_says_what_the_summary_does():
    done = jaxcomm("report", ROOT / "tests" / "samples" / "format1" / "check.json", "--summary")
    said = "hang on link 0-2; cure: NCCL_P2P_DISABLE=1"
    assert done.stdout == f"jaxcomm FAIL: {said}\n"
    last = done.stderr.splitlines()[-1]
    assert last.startswith("FAIL: 2 of 4 checks failed") and said in last


@pytest.mark.parametrize(
    ("findings", "words"),
    [
        ([HANG], "hang: shard.data hangs"),
        ([replace(HANG, devices=(3,), cure=Cure({"A": "1"}, False))], "hang on device 3"),
        ([replace(HANG, cure=Cure({}, True, unset=("NCCL_A",)))], "hang; cure: unset NCCL_A"),
        ([finding("broken-case", "no fn"), replace(HANG, nodes=("n7",))], "hang on n7"),
    ],
)
def test_it_names_the_cause_the_culprit_and_a_verified_cure(findings, words):
    *_, last = lines.conclusion(Report(verdict="fail", summary="1 failed", findings=findings))
    assert lines.as_text(last) == f"FAIL: 1 failed; {words} (0.0 s)"


def test_own_frames_are_left_out_of_a_stack_and_of_a_log():
    own = f'  File "{evidence.__file__}", line 1, in inner\n    own_code()\n'
    theirs = '  File "/home/me/jaxcomm/case.py", line 2, in fn\n'
    trace = f"Traceback (most recent call last):\n{theirs}{own * 7}OSError: no\n"
    shown = "\n".join(evidence.details(Breakdown("raised", "", Phase("x", "run"), trace, trace)))
    assert shown.count("case.py") == 2 and "OSError: no" in shown
    assert "evidence.py" not in shown and "own_code" not in shown
    only_own = Breakdown("hang", "", Phase("x", "run"), own)
    assert evidence.details(only_own) == [
        "the stack is all in jaxcomm; a saved report has it in full"
    ]
