"""The failures of JAX jobs and their schedulers, and the errors that no rule knows."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import mesh_utils

from tests.explain.reading import findings_in, report_on, run

E = "E0304 09:12:01.100201    4101 "
OLD_E = "2024-03-04 09:12:01.100201: E external/xla/xla/"
SLURM = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T10:00:00 DUE TO {} ***"
STUCK = (
    f"{E}rendezvous.cc:38] This thread has been waiting for `x` for 10 seconds and may be stuck."
)
BARRIER = "JaxRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Id: save"
SILENT = "UNAVAILABLE: The following tasks are unhealthy (stopped sending heartbeats):"
NO_CUDNN = "XlaRuntimeError: FAILED_PRECONDITION: DNN library initialization failed."
REPLICA = f"{E}xla/x.cc:1] Execution of replica 0 failed: "
LAST_WARNING = (
    "XlaRuntimeError: INTERNAL: Last NCCL warning(error) log entry (may be unrelated) '{}'"
)
NO_INIT = f"{E}x.cc:1] failed call to cuInit: CUDA_ERROR_UNKNOWN"
TO_MESH = "grid = np.array(jax.devices()).reshape(4, 2)"
IN_THE_COMPILER = "    @     0x7f00aa  xla::HloPassPipeline::Run()"
NO_CONTEXT = "W x.cc:1] failed call to cuDevicePrimaryCtxRetain: CUDA_ERROR_"
NO_CARD = "RuntimeError: INTERNAL: no supported devices found for platform CUDA"
SEGFAULT = "Segmentation fault (core dumped)"
PADDINGS = pytest.mark.parametrize("padding", ["", "\n" * 1500], ids=["first", "deep"])


def traceback(*paths):
    frames = (line for path in paths for line in (f'  File "/{path}", line 3, in f', "    g()"))
    return ["Traceback (most recent call last):", *frames]


@PADDINGS
@pytest.mark.parametrize(
    "line",
    [
        f"{E}pjrt_client.cc:77] The moon is in the wrong phase",
        f"{OLD_E}service/x.cc:5] The moon is in the wrong phase",
        f"3: {OLD_E}service/x.h:5] The moon is in the wrong phase",
        f" 40%|####  | 4/10 [00:04<00:06]{E}x.cc:1] The moon is in the wrong phase",
        "F0304 09:12:01.100201    4101 x.cc:1] The moon is in the wrong phase",
        "E0304 09:12:01.100201 1401 train.py:9] Giving up",
        "ERROR:root:Giving up",
        "n1:4:7 [0] x.cc:3 NCCL WARN The moon is in the wrong phase",
        "n1:4:7 [0] x.cc:3 NCCL ATTN The moon is in the wrong phase",
        "[12.5] Kernel panic - not syncing: Attempted to stop init",
        "[12.5] watchdog: BUG: soft lockup - CPU#3 stuck for 22s!",
        "| Targeted Stress           | Fail - All |",
        "|                           | GPU3: Fail |",
        "INTERNAL: The moon is in the wrong phase",
        "Skipping item 3. INVALID_ARGUMENT: The moon is in the wrong phase",
        "UnfilteredStackTrace: jaxlib.xla_extension.XlaRuntimeError: The moon is full",
        "E       KeyError: 'moon'",
        "`KeyError: 'moon'`",
        "[worker] watching failed: UNAVAILABLE: the moon is in the wrong phase",
        "[x.cc : 7] RAW: Check moon != full failed",
        "python: x.cc:7: void f(): Assertion `moon != full' failed.",
        "Command exited with non-zero status 3",
        "zsh: killed     python train.py",
        "2025-03-01 10:00:00.123 | ERROR    | train:main:7 - Giving up",
        "2025-03-01 10:00:00,123 - train - ERROR - Giving up",
        "[2025-03-01 10:00:00,123][train][ERROR] - Giving up",
        "2025-03-01 10:00:00,123 ERROR worker.py:7 -- Giving up",
        "**web-1  | KeyError: 'moon'**",
        "    | KeyError: 'moon'",
        "====== 2 failed, 7 passed in 3.1s ======",
        "xlaruntimeerror: the moon is in the wrong phase",
        "slurmstepd-n1: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T10:00:00 ***",
    ],
)
def test_an_error_that_no_rule_knows_is_quoted(padding, line):
    (found,) = findings_in(f"{padding}{line}\nstep 9 loss 0.5")
    assert found.cause == "unknown" and found.evidence[0].endswith(line.strip())


@PADDINGS
@pytest.mark.parametrize(
    "line",
    [
        f"{OLD_E}service/slow_operation_alarm.cc:133] The operation took 4.2s",
        f"{E}cuda_timer.cc:86] Delay kernel timed out: measured time has sub-optimal accuracy.",
        f"{E}spmd_partitioner.cc:613] [spmd] Involuntary full rematerialization.",
        "| GPU Memory                | Pass - All |",
        "best_loss: inf, loss_scale=inf, abort_on_nan_loss: True, loss info: none",
        "settings: {'early_stop_loss': '-inf', 'loss_threshold': inf, 'loss_tol': nan}",
        "epoch E 3 of run E0304",
        "a read gave UNAVAILABLE: no connection; will retry",
        "| STEP | ERROR | TIME |",
        "Step 3: info follows",
        "Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so",
        "2024-03-04 09:12:01.1: W external/xla/x.cc:5] INTERNAL: trying another way",
        "a.py:3: UserWarning: no entry in the cache: XlaRuntimeError: INTERNAL: x",
    ],
)
def test_noise_is_no_failure(padding, line):
    assert report_on(padding + line).verdict == "pass"


@PADDINGS
@pytest.mark.parametrize(
    ("causes", "lines"),
    [
        (["job-preempted", "collective-timeout"], [SLURM.format("PREEMPTION"), BARRIER]),
        (["job-time-limit", "peer-died"], [SLURM.format("TIME LIMIT"), SILENT]),
        (["job-time-limit", "collective-timeout"], [SLURM.format("TIME LIMIT"), BARRIER]),
        (["collective-timeout", "job-time-limit"], [STUCK, SLURM.format("TIME LIMIT")]),
        (["unknown", "job-time-limit"], ["KeyError: 'x'", SLURM.format("TIME LIMIT")]),
        (["node-unreachable", "peer-died"], [SILENT, SLURM.format("NODE FAILURE")]),
        (["crash", "peer-died"], [f"1: {SEGFAULT}", f"0: {SILENT}"]),
        (["peer-died", "crash"], [SILENT, SEGFAULT]),
        (["unknown", "crash"], ["KeyError: 'x'", SEGFAULT]),
        (["cuda-library-error"], [NO_CUDNN]),
        (
            ["out-of-memory", "cuda-library-error"],
            [f"{E}x.cc:1] CUDA_ERROR_OUT_OF_MEMORY", NO_CUDNN],
        ),
        (
            ["out-of-memory", "cuda-library-error"],
            [f"{E}cuda_dnn.cc:1] Memory usage: 5000000 bytes free, 9000000000 total", NO_CUDNN],
        ),
        (["cuda-library-error"], [f"{E}x.cc:1] Memory usage: 8000000000 bytes free", NO_CUDNN]),
        (["infiniband-error"], [LAST_WARNING.format("Call to ibv_modify_qp failed")]),
        (
            ["nccl-version-mismatch"],
            [LAST_WARNING.format("Invalid config blocking attribute value")],
        ),
        (["unsupported-gpu-arch"], ["W x.cc:1] ptxas does not support CC 9.0", REPLICA + "x"]),
        (["out-of-memory"], [REPLICA + "RESOURCE_EXHAUSTED:"]),
        (["cuda-graph-error"], [REPLICA + "Failed to create a node and add it to a CUDA graph"]),
        (
            ["illegal-memory-access"],
            [REPLICA + "CUDA_ERROR_LAUNCH_FAILED", "F xla/x.cc:1] Check failed: SynchronizeAll()"],
        ),
        (["jax-plugin-mismatch"], ["AttributeError: module 'jaxlib.x' has no attribute 'y'"]),
        (["unknown"], ["ModuleNotFoundError: No module named 'jaxlib.xla_extension'"]),
        (["cuda-library-missing"], ["nvlink fatal : Input file 'a.cubin' newer than toolkit"]),
        (["checkpoint-error"], [*traceback("orbax/checkpoint/a.py"), "KeyError: 'x'"]),
        (["checkpoint-error"], ["File ~/orbax/checkpoint/a.py:3, in f()", "", "KeyError: 'x'"]),
        (["unknown"], [*traceback("orbax/checkpoint/a.py"), "XlaRuntimeError: INTERNAL: x"]),
        (["unknown"], [*traceback("orbax/checkpoint/a.py", "mine.py"), "KeyError: 'x'"]),
        (["jax-plugin-mismatch"], [*traceback("jax_plugins/a.py"), "ImportError: no y"]),
        (["distributed-setup"], [*traceback("jax/_src/clusters/a.py"), "KeyError: 'x'"]),
        (["driver-unavailable"], [NO_INIT, *traceback("a.py")]),
        (["unknown"], [NO_INIT, "step 1", *traceback("a.py")]),
        (["unknown"], [NO_INIT, *traceback("a.py"), "KeyError: 'x'"]),
        (["mesh-size-mismatch"], ["Cell In[2], line 4", f"----> 4 {TO_MESH}", "", "ValueError: x"]),
        (["unknown"], ["Cell In[2], line 5", f"      4 {TO_MESH}", "----> 5 f()", "ValueError: x"]),
        (["xla-internal-error"], ["F a.cc:5] Check failed: n > 0", IN_THE_COMPILER]),
        (["xla-internal-error", "crash"], [SEGFAULT, IN_THE_COMPILER]),
        (["job-time-limit"], [SLURM.format("TIME LIMIT"), IN_THE_COMPILER]),
        (["cuda-library-error"], [f"{E}cuda_blas.cc:1] The moon is in the wrong phase"]),
        (["cuda-graph-error"], ["RuntimeError: the CUDA graph is in the wrong phase"]),
        (["checkpoint-error"], ["ValueError: TensorStore is in the wrong phase"]),
        (["unknown"], ["KeyError: 'x'", "ValueError: TensorStore is in the wrong phase"]),
        (["unsupported-gpu-arch"], ["PTX version 8.0 does not support target 'sm_120'"]),
        (["autotuning-mismatch"], [f"{E}buffer_comparator.cc:1] Difference at 0: 1, expected 2"]),
        (["out-of-memory"], [REPLICA + "INTERNAL: Failed to allocate 512 bytes for a constant"]),
        (["coordinator-unreachable"], ["[w3] UNAVAILABLE: failed to connect to all addresses"]),
        (["crash"], ["double free or corruption (out)"]),
        (["jax-plugin-mismatch"], traceback("a.py", "jax_plugins/a.py")),
        (["sharding-mismatch"], ["ValueError: PartitionSpec('moon') is in the wrong phase"]),
        (["out-of-memory", "missing-gpu"], [NO_CONTEXT + "OUT_OF_MEMORY", "", NO_CARD]),
        (["driver-unavailable", "missing-gpu"], [NO_CONTEXT + "UNKNOWN", "", NO_CARD]),
        (["cpu-fallback"], ["No GPU found; running on CPU"]),
        (["checkpoint-error"], ["ValueError: Found incomplete checkpoint at /runs/9."]),
        (
            ["distributed-setup"],
            ["RuntimeError: distributed.initialize should only be called once."],
        ),
        (["xla-internal-error"], ["F0304 09:12:01.1 4 shape_util.cc:9] Check failed: a == b"]),
        (["unknown", "non-finite-loss"], ["step 4 loss nan", "KeyError: 'x'"]),
    ],
)
def test_what_outranks_what(padding, causes, lines):
    assert [found.cause for found in findings_in(padding + "\n".join(lines))] == causes


def test_a_traceback_without_its_ends_is_no_pass():
    (found,) = findings_in('  File "a.py", line 3, in f\n    raise Moon(phase)')
    assert found.cause == "unknown" and found.evidence == ("line 2: raise Moon(phase)",)


def use_after_deletion():
    array = jnp.ones(2)
    array.delete()
    return array + 1


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("mesh-size-mismatch", lambda: mesh_utils.create_device_mesh((37, 2))),
        ("mesh-size-mismatch", lambda: jax.make_mesh((37,), ("x",))),
        ("deleted-array", use_after_deletion),
    ],
)
def test_the_installed_jax_still_uses_these_words(cause, mistake):
    with pytest.raises((ValueError, RuntimeError)) as raised:
        mistake()
    assert findings_in(raised.exconly())[0].cause == cause


@pytest.mark.parametrize(
    "form",
    [
        "step 9 loss {}",
        "{{'train/loss': Array({}, dtype=float32)}}",
        "1%|\r 2%| Loss={}]",
        "Step 07: {} eV",
    ],
)
def test_a_loss_that_stays_nan_fails_and_one_that_recovers_warns(form):
    lines = [form.format(value) for value in [1.5] * 2000 + ["nan"] * 3]
    stays = report_on("\n".join([*lines, "val_loss 0.3"]))
    assert (stays.verdict, stays.findings[0].cause) == ("fail", "non-finite-loss")
    assert stays.findings[0].evidence[0].startswith("line 2001: ")
    recovers = report_on("\n".join([*lines, form.format(0.7)]))
    assert (recovers.verdict, recovers.findings[0].cause) == ("warn", "non-finite-loss")


@pytest.mark.parametrize(
    ("code", "message"),
    [(1, "INTERNAL: RET_CHECK failure (a.cc:3) x"), (0, "Results do not match the reference.")],
)
def test_a_fault_of_the_compiler_points_to_verify(code, message):
    done = run("-", input=f"{E}x.cc:1] {message}")
    assert done.code == code and "jaxcomm verify -- " in done.text


def test_a_pod_that_was_started_on_one_host_is_not_called_healthy():
    warning = "UserWarning: TPU backend initialization is taking more than 60.0 seconds. "
    (found,) = findings_in(warning + "Did you run your code on all TPU hosts? See the manual.")
    assert (found.cause, found.severity) == ("distributed-setup", "warn")
