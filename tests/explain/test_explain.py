"""jaxcomm explain. The logs here are written for the tests, from the libraries' messages."""

import bz2
import gzip
import json
import random
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcomm.core.causes import CAUSES
from jaxcomm.core.report import Report
from jaxcomm.explain import rules, vocabulary
from jaxcomm.explain.line_filter import scan_text
from jaxcomm.explain.reading import scan_files
from tests.command import LIMIT, environment, jaxcomm
from tests.explain.reading import cause_in, findings_in, run

NCCL = "gpu7:41:77 [2] "
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.4]:771"
FALLBACK = "WARNING: A GPU may be present, but a CUDA-enabled jaxlib is not installed."
STUCK = "E0101 10:00:00.1 7 rendezvous.cc:38] This thread has been waiting for `{}` for 10 seconds and may be stuck."  # noqa: E501
XID = "NVRM: Xid (PCI:0000:3b:00): {}, pid=4, name=python"


def timeout(rank, sequence=90, operation="ALLREDUCE", size=64):
    work = f"WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={size}, Timeout(ms)=600000)"
    return f"[E ProcessGroupNCCL.cpp:563] [Rank {rank}] Watchdog caught collective operation timeout: {work}"  # noqa: E501


LOGS = [
    (
        "mnnvl-unavailable",
        [f"{NCCL}NCCL WARN MNNVL (cliqueSize 8) is available but not working on this system."],
    ),
    (
        "shm-too-small",
        [f"{NCCL}NCCL WARN Call to posix_fallocate failed : No space left on device"],
    ),
    ("disk-full", ["OSError: [Errno 28] No space left on device: '/runs/state.npz'", CLOSED]),
    (
        "memlock-limit",
        [f"{NCCL}NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory"],
    ),
    ("open-file-limit", ["OSError: [Errno 24] Too many open files: '/data/shard-7'", CLOSED]),
    ("host-out-of-memory", [CLOSED, "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0."]),
    (
        "out-of-memory",
        [CLOSED, "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes"],
    ),
    ("cuda-library-missing", ["RuntimeError: Unable to load cuBLAS. Is it installed?", FALLBACK]),
    ("cpu-fallback", [FALLBACK]),
    ("container-lost-gpus", ["Failed to initialize NVML: Unknown Error"]),
    ("missing-gpu", ["RuntimeError: No CUDA GPUs are available"]),
    ("wrong-result", ["# Out of bounds values : 12 FAILED"]),
    ("gpu-lost", [XID.format(45), XID.format(79), XID.format(154)]),
    (
        "illegal-memory-access",
        ["RuntimeError: CUDA error: an illegal memory access was encountered", timeout(1)],
    ),
    (
        "collective-timeout",
        [timeout(1), "RuntimeError: CUDA error: an illegal memory access was encountered"],
    ),
    ("collective-timeout", [timeout(1), CLOSED]),
    ("collective-timeout", [STUCK.format("a"), STUCK.format("b"), "Thread is unstuck!"]),
    ("collective-timeout", [timeout(0, operation="SEND"), timeout(1, operation="RECV")]),
    ("collective-mismatch", [timeout(0), timeout(1), timeout(2, size=32)]),
    ("collective-mismatch", [timeout(0), timeout(1, operation="BROADCAST")]),
    ("application-error", ["KeyError: 'labels'", timeout(1)]),
    ("peer-died", [CLOSED]),
    (None, [STUCK.format("a"), "Thread is unstuck! Warning above was a false-positive."]),
    (None, [f"{NCCL}misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]", "exit code 0"]),
    (
        None,
        ["W bfc_allocator.cc:4] Allocator (GPU_0_bfc) ran out of memory trying to allocate 2GiB"],
    ),
    (
        None,
        ["Exception ignored in: <function f>", "Traceback (most recent call last):", "OSError: x"],
    ),
    ("unknown", ["Traceback (most recent call last):", "ZeroDivisionError: division by zero"]),
    ("crash", ["Segmentation fault (core dumped)"]),
]
TRACEBACK = "Traceback (most recent call last):"
IGNORED = "Exception ignored in: <function f>"
NO_CUDART = "W dso_loader.cc:6] Could not load dynamic library 'libcudart.so.12'; dlerror: libcudart.so.12: cannot open shared object file"  # noqa: E501
TRUNCATED = f"{NCCL}bootstrap.cc:7 NCCL WARN Message truncated : received 96 bytes instead of 8"
ROW = "   4096   1024   float   sum   -1   20.5   0.20   0.30   {}   20.1   0.20   0.30   {}"
# Their prefixes and line ends are the point, so they are not dressed or wrapped.
EXACT_LOGS = [
    ("unknown", [f" 40%|####  | 4/10 [00:04<00:06]{TRACEBACK}", "queue.Empty"]),
    ("unknown", [" 40%|####  | 4/10 [00:04<00:06]Killed"]),
    ("unknown", ["2025-03-01 10:00:00,123 - train - ERROR - ValueError: no rows"]),
    ("unknown", [json.dumps({"message": "step 3", "exc_info": "KeyError: 'x'"})]),
    ("crash", [IGNORED, "Segmentation fault (core dumped)"]),
    ("unknown", [IGNORED, TRACEBACK, "queue.Empty", TRACEBACK, "KeyError: 'x'"]),
    ("unknown", ["[ERROR] [launch.py:3] ['python', 'a.py'] exits with return code = 1"]),
    ("crash", ["*** SIGSEGV received at time=7 on cpu 3 ***"]),
    ("unknown", [TRUNCATED, "NCCL version 2.20.5+cuda12.4"]),
    ("unknown", [NO_CUDART, "ConnectionError: the data server is down"]),
    ("unknown", [TRACEBACK, '  File "a.py", line 3, in f', '    f("CUDA out of memory")', "E: x"]),
    ("nccl-version-mismatch", ["NCCL version 2.18.1", "NCCL version 2.20.5", TRUNCATED]),
    ("application-error", [f"<w> {TRACEBACK}", "<w> KeyError: 'x'", timeout(1)]),
    ("application-error", [" 1%|\r 2%|\r[rank1]: KeyError: 'x'"]),
    (
        "application-error",
        ["(head, rank=0, pid=4) [rank1]: RuntimeError: x is on cuda:1, y on cpu"],
    ),
    ("network-interface", ["Last error:", "socketStartConnect: Connect to 10.0.0.4<7> failed : x"]),
    ("network-interface", [f"{NCCL}socket.h:3 WARN Call to connect failed : Connection timed out"]),
    ("host-out-of-memory", [TRACEBACK, "MemoryError"]),
    (
        "peer-died",
        ["[rank0]: RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."],
    ),
    ("cpu-fallback", ["CUDA backend failed to initialize: CUDA_ERROR_NOT_INITIALIZED"]),
    ("cuda-library-missing", [NO_CUDART, FALLBACK]),
    ("nvlink-error", [XID.format(45) + ", caused by previous Xid 145"]),
    ("nvlink-error", [XID.format(149) + ", NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6)"]),
    ("gpu-needs-reset", ["XidCriticalError: Xid=158 on Device=GPU-1; marking device as unhealthy"]),
    ("crash", ["traceback : Signal 7 (SIGBUS) received by PID 4121"]),
    ("crash", ["systemd-coredump[9]: Process 4121 (python3) of user 1000 dumped core."]),
    ("shm-too-small", ["#0  0x00007f3a41544f3b in ncclShmOpen(char*) () from libnccl.so.2"]),
    *(("gpu-needs-reset", [XID.format(xid)]) for xid in (46, 109, 110, 136, 155, 156, 158)),
    ("gpu-needs-reset", [XID.format(154) + " changed from 0x0 (None) to 0x1 (GPU Reset Required)"]),
    ("wrong-result", [ROW.format(0, 12)]),
    ("collective-timeout", [f"[rank0]:{timeout(0)}", f"[rank4]:{timeout(0, size=32)}"]),
    (None, [ROW.format(0, 0), ROW.format("2e-07", "2e-07"), ROW.format(0, "N/A")]),
    (None, [NO_CUDART, '"OOMKilled": false,', "error: 0.031", "Killed 0 stale workers"]),
    (None, [IGNORED, IGNORED, TRACEBACK, TRACEBACK, "OSError: x", "OSError: x"]),
    (None, [f"W0301 10:00:00.1 7 compile.py:9] {line}" for line in (TRACEBACK, "KeyError: 'x'")]),
    (None, ["[W] The server socket has failed to bind to [::]:7 (98 - Address already in use)."]),
]
HARMLESS = [
    "step 40 loss 1.25 error_rate 0.03",
    f"{NCCL}NCCL INFO NET/Plugin : No plugin found (libnccl-net.so), using internal implementation",
    "INFO: Unable to initialize backend 'tpu': libtpu.so: cannot open shared object file",
    "E cuda_dnn.cc:9261] Unable to register cuDNN factory: one has already been registered",
    "WARNING: /dev/shm has only 67108864 bytes available. This will harm performance!",
    "",
]
PREFIXES = [
    "12: ", "[1,3]<stderr>:", "[rank5]: ", "[default0]:", "(Worker pid=77, ip=10.0.0.9) ",
    "2025-03-01T10:00:00.123Z ", "[2025-03-01 10:00:00,123] ", "node03: ", "[ 1234.5678] ",
    "2025-03-01T10:00:00.1Z stderr F ", "Mar  1 10:00:00 node03 python[77]: ",
]  # fmt: skip


@pytest.mark.parametrize(("cause", "lines"), LOGS + EXACT_LOGS)
def test_the_root_cause_comes_first(cause, lines):
    assert next((found.cause for found in findings_in("\n".join(lines))), None) == cause


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    log=st.sampled_from(LOGS[:-2]),
    prefixes=st.lists(st.sampled_from(PREFIXES), max_size=3),
    coloured=st.booleans(),
    as_json=st.booleans(),
    end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1"]),
    packed=st.booleans(),
    padding=st.sampled_from([0, 3, 3, 3, 1100]),
    seed=st.integers(0, 99),
)
@pytest.mark.slow
def test_the_form_of_a_log_does_not_change_the_answer(
    tmp_path_factory, log, prefixes, coloured, as_json, end, encoding, packed, padding, seed
):
    cause, lines = log
    if any("Rank" in line for line in lines):  # one rank cannot speak for all
        prefixes = [prefix for prefix in prefixes if prefix not in PREFIXES[:4]]
    lines = [*random.Random(seed).choices(HARMLESS, k=padding), "caf\xe9 is open", *lines]
    lines = [f"\x1b[31m{line}\x1b[0m" if coloured else line for line in lines]
    lines = ["".join(prefixes) + line for line in lines]
    lines = [json.dumps({"log": f"{line}\n"}) if as_json else line for line in lines]
    data = end.join(lines).encode(encoding)
    path = tmp_path_factory.getbasetemp() / "dressed.log"
    path.write_bytes(gzip.compress(data) if packed else data)
    assert cause_in(path) == cause


@pytest.mark.parametrize("width", [60, 80, 100])
def test_wrapping_does_not_change_the_answer(width):
    for cause, lines in LOGS:
        folded = [line[at : at + width] for line in lines for at in range(0, len(line), width)]
        by_words = [piece for line in lines for piece in textwrap.wrap(line, width)]
        for wrapped in (folded, by_words):
            assert next((f.cause for f in findings_in("\n".join(wrapped))), None) == cause, wrapped


def test_every_phrase_is_found_deep_in_a_log_and_every_cause_has_advice():
    assert {rule.cause for rule in rules.RULES} <= {cause.id for cause in CAUSES}
    proofs = [
        (b" ".join(p.parts).decode(), cause)
        for p, kind, cause in vocabulary.phrases()
        if kind == "proof"
    ]
    clues = scan_text("\n" * 2000 + "\n\n".join(text for text, _ in proofs))
    for cause, found in clues.proofs.items():
        assert len(found) >= min(sum(own == cause for _, own in proofs), 64), cause
    assert clues.proofs.keys() == {cause for _, cause in proofs}


def test_a_number_is_not_lost_among_lines_that_differ_only_in_theirs():
    (found,) = findings_in("\n".join([XID.format(45)] * 5000 + [XID.format(79)]))
    assert (found.cause, found.place.gpus) == ("gpu-lost", ("0000:3b:00",))
    assert found.evidence[0].startswith("line 5001: ")


def test_every_withdrawal_counts_in_a_long_log():
    lines = [line for name in "xy" * 1600 for line in (STUCK.format(name), "Thread is unstuck!")]
    assert not findings_in("\n".join(lines))


def test_each_file_is_read_once_and_on_its_own(tmp_path):
    (tmp_path / "0.log").write_text(IGNORED)
    (tmp_path / "1.log").write_bytes(bz2.compress(b"KeyError: 'x'", compresslevel=1))
    scan = scan_files([str(tmp_path), f"{tmp_path}/./1.log"])
    assert (len(scan.lengths), len(scan.clues.exceptions)) == (2, 1)


def test_the_rank_that_reports_no_timeout_is_the_suspect():
    (found,) = findings_in("\n".join(["3: started", *map(timeout, (0, 1, 2))]))
    assert (found.suspects, found.devices, found.place.ranks) == ((3,), (), (0, 1, 2))


@pytest.mark.parametrize("padding", [0, 1100])
@pytest.mark.parametrize("ending", ["StopIteration", "queue.Empty", "data.BadShard: 7"])
def test_an_exception_of_any_name_ends_its_traceback(padding, ending):
    frame = ['3:   File "a.py", line 9, in f', "0: Epoch: 4", "3:     batch = next(rows)"]
    lines = ["ok"] * padding + [f"3: {TRACEBACK}", *frame, f"3: {ending}", f"0: {timeout(0)}"]
    found = findings_in("\n".join(lines))[0]
    assert (found.cause, found.place.ranks) == ("application-error", (3,))
    assert found.evidence == (f"line {padding + 5}: 3: {ending}",)


def test_the_tasks_that_the_coordinator_lists_as_dead_are_the_suspects():
    news = "0: The following tasks are unhealthy (stopped sending heartbeats):"
    tasks = [f"0: /job:jax_worker/replica:0/task:{task}" for task in (3, 5)]
    found = findings_in("\n".join(["1: started", f"0: {STUCK.format('x')}", news, *tasks]))[0]
    assert (found.cause, found.suspects) == ("peer-died", (3, 5))


def test_a_job_that_ran_out_of_time_may_have_hung():
    (found,) = findings_in("slurmstepd: error: *** STEP 8.0 CANCELLED DUE TO TIME LIMIT ***")
    assert (found.cause, "it hung" in found.advice) == ("job-time-limit", True)


def test_timeouts_in_the_first_collective_suggest_the_p2p_check():
    (found,) = findings_in("\n".join(timeout(rank, sequence=1) for rank in range(4)))
    assert "NCCL_P2P_DISABLE" in found.advice
    assert "p2p.*" in found.rerun


def test_a_folder_of_ranks_gives_the_cause_its_place_and_then_the_consequence(tmp_path):
    (tmp_path / "0.log").write_text(f"[rank0]: {CLOSED}\n")
    (tmp_path / "1.log").write_text(
        f"ok\n[rank1]: {NCCL}NCCL WARN Cuda failure 2 'out of memory'\x07\x1b]0;x\n"
    )
    (tmp_path / "2.log").touch()
    done = run(tmp_path)
    root, *rest = done.report["findings"]
    assert (done.code, root["cause"]) == (1, "out-of-memory")
    assert root["place"] == {"ranks": [1], "hosts": ["gpu7"], "gpus": ["2"]}
    assert root["evidence"][0].startswith(f"{tmp_path / '1.log'}, line 2: ")
    assert {(f["severity"], f["consequence_of"]) for f in rest} == {("info", "out-of-memory")}
    assert "Confirm with: jaxcomm check" in done.text
    assert "2.log is empty" in done.text
    assert not {"\x07", "\x1b"} & set(done.text)


def test_standard_input_one_enormous_line_and_a_healthy_log():
    done = run("-", input="one\n" + "x = 1; " * 400_000 + FALLBACK + " y" * 100_000)
    assert done.findings[0]["evidence"][0].startswith("line 2: ...")
    assert "CUDA-enabled" in done.findings[0]["evidence"][0]
    assert run("-", input="\n".join(HARMLESS)).code == 0


@pytest.mark.parametrize("filler", ["x", " ", "\u00e9"])
def test_a_long_line_is_quoted_where_it_matters(filler):
    (found,) = findings_in("a" + filler * 1500 + FALLBACK + " y" * 500)
    assert "CUDA-enabled jaxlib is not installed" in found.evidence[0]


def test_a_packed_log_without_its_end_is_read_as_far_as_it_goes(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(f"{FALLBACK}\n".encode() * 99)[:-6])
    done = run(tmp_path / "cut.gz")
    assert done.findings[0]["cause"] == "cpu-fallback"
    assert "cut.gz after line" in done.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"\n", "is empty"),
        (random.Random(0).randbytes(4000), "binary"),
        (Report().to_json().encode(), "use jaxcomm report"),
    ],
    ids=["missing", "empty", "binary", "report"],
)
def test_what_is_no_log_gets_one_line(tmp_path, data, message):
    if data is not None:
        (tmp_path / "log").write_bytes(data)
    done = jaxcomm("explain", tmp_path / "log")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_it_imports_neither_jax_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "jaxcomm", "explain", "-"]
    done = subprocess.run(
        command, input=CLOSED, env=environment(), capture_output=True, text=True, timeout=LIMIT
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1
    assert not imported & {"jax", "numpy", "asyncio"}


def test_mixed_models_are_listed_with_the_way_to_their_masks(tmp_path):
    (tmp_path / "job.log").write_text(
        'INVALID_ARGUMENT: executable is built for device CUDA:0 of type "NVIDIA A100"; '
        'cannot run it on device CUDA:1 of type "NVIDIA A800"\n'
    )
    text = jaxcomm("explain", tmp_path / "job.log").stdout
    assert "# CUDA:0 is NVIDIA A100\n" in text and "# CUDA:1 is NVIDIA A800\n" in text
    assert "jaxcomm inventory prints a CUDA_VISIBLE_DEVICES for each model" in text
