"""Which breakdowns another job on the card accounts for."""

import pytest

from jaxcomm.core.events import Breakdown, Comparison, Mismatch, Outcome, Phase, Trial
from jaxcomm.core.node import Gpu, GpuProcess
from jaxcomm.core.task import Task
from jaxcomm.diagnosis.results import result_of
from jaxcomm.node import other_jobs

CHECK = "collective.all-reduce"
EMPTY = Gpu(memory_total_mib=81920, memory_used_mib=600, processes=())
BUSY = Gpu(memory_total_mib=81920, memory_used_mib=70000)
WORKING = Gpu(processes=(GpuProcess(7),), utilization=100)
XLAS = "JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4.00MiB"
CUPYS = "OutOfMemoryError: Out of memory allocating 67,108,864 bytes (allocated so far: 0 bytes)."
NCCLS = "n:1:1 [0] alloc.h:5 NCCL WARN Cuda failure 2 'out of memory'"
TAKEN = "CUDA_ERROR_DEVICE_UNAVAILABLE: CUDA-capable device(s) is/are busy or unavailable"


def status(gpu, ending, detail, log, events=()):
    broke = Breakdown(ending, detail, Phase("run the program", "run", (0, 1)), log=log)
    trial = Trial(Task(CHECK, ((0, 1),), 0, "quick"), (Outcome(events, broke),))
    return result_of(CHECK, [other_jobs.excused(trial, {0: EMPTY, 1: gpu})]).status


@pytest.mark.parametrize(
    ("gpu", "ending", "detail", "log"),
    [
        (BUSY, "raised", XLAS, ""),
        (BUSY, "raised", CUPYS, ""),
        (BUSY, "raised", "NcclError: unhandled cuda error", NCCLS),
        (BUSY, "hang", "", "Allocator (GPU_1_bfc) ran out of memory trying to allocate 4MiB"),
        (Gpu(), "raised", XLAS, ""),  # NVML cannot tell
        (WORKING, "hang", "", ""),
        (Gpu(compute_mode="exclusive"), "raised", "RuntimeError: no device", TAKEN),
    ],
)
def test_it_is_no_verdict_beside_a_job_and_a_failure_on_an_empty_card(gpu, ending, detail, log):
    assert [status(each, ending, detail, log) for each in (gpu, EMPTY)] == ["error", "fail"]


def test_a_job_excuses_nothing_else():
    wrong = Comparison("the sum", "exact", (0, 1), (Mismatch("x", 1, 1, 64, (0,), "1", "0"),))
    assert status(BUSY, "hang", "", "") == "fail"
    assert status(WORKING, "crash", "died of SIGSEGV", "") == "fail"
    assert status(BUSY, "raised", "CUDA_ERROR_ECC_UNCORRECTABLE", NCCLS) == "fail"
    assert status(BUSY, "raised", XLAS, "", (wrong,)) == "fail"
