"""All phrases that are looked for: those of the rules, and those that name no cause."""

import functools
import re
from collections.abc import Iterator
from typing import Literal

from jaxcomm.explain.phrases import Phrase, any_of, parse
from jaxcomm.explain.rules import RULES

# XLA logs the first after some seconds in a collective, and the second if it then finishes.
_MAYBE_STUCK = "waiting ... and may be stuck"
_UNSTUCK = "is unstuck"
# A failure, of no known cause.
_FAILURES = """
    {Fatal Python error|terminate called|(core dumped)|Check failed:} !! {set_dumpable}
    {Test NCCL failure|Test CUDA failure|Test failure|NCCL error in:|Failed, NCCL error}
    {srun: error:|slurmstepd: error:|mpirun detected that one or more|mpirun noticed that process}
    {Execution of replica ... failed|failed (exitcode:|ChildFailedError|make: ***|LLVM ERROR:}
    FATAL ERROR !! {non-fatal|nonfatal|no fatal}
    {ncclInternalError|ncclSystemError|ncclInvalidUsage|ncclInvalidArgument}:
    {NCCL failure common.cu|Message truncated : received|we are taking the entire process down}
    {CUDA_ERROR_LAUNCH_TIMEOUT|CUDA error at}
    *** {SIGABRT|SIGFPE|SIGTERM} received
    {received|terminated with} signal {SIGABRT|SIGKILL|SIGSYS},
    {MPI_ABORT was invoked|BAD TERMINATION OF ONE OF|Error response from daemon|CrashLoopBackOff}
    {error while loading shared libraries|symbol lookup error|: can't open file}
    {python|python3|torchrun|mpirun|srun}: command not found
    {JAX distributed service detected fatal errors|Terminating process because the coordinator}
    {*** JOB|*** STEP} ... CANCELLED AT
    {SIGTERM caught at|RAW: Raising signal|RAW: Check |Abort trap: 6|Killed: 9|panicked at}
    : Assertion ... failed
    {zsh: killed|zsh: abort|zsh: bus error|zsh: illegal hardware|Command terminated by signal}
    {exited with non-zero status|exited with non-zero exit|exited with a non-zero}
    {The kernel appears to have died|The Kernel crashed while|KernelRestarter: restarting kernel|session crashed for an}
    {Kernel panic|BUG: soft lockup|BUG: unable to handle|BUG: kernel NULL|kernel BUG at|Oops: 0}
    {Watchdog detected hard LOCKUP|Machine Check Exception|event severity: fatal|Processor context corrupt}
    {INFO: task ... blocked for more than|I/O error, dev|EXT4-fs error|Remounting filesystem read-only}
    {EDAC ... UE memory|Uncorrected hardware memory error|severity=Uncorrect|general protection fault}
    mlx5_core ... {device's health compromised|Fatal error|firmware internal error}
"""
# Nearly every NCCL warning is an error. These are the exceptions.
_HARMLESS_NCCL_WARNINGS = """
    Failed to open {libibverbs|libmlx5|libgdrapi}
    {NET/Plugin|NET/OFI|TUNER/Plugin|plugin|Could not find real path|Topology detection}
    {non-fatal|Got async|mismatched physical devices|missing symbol|Could not enable P2P}
    {is deprecated|Ignoring|Falling back|fall back|set by environment|Missing "iommu=pt"|ibv_open_device}
    {[Service thread] Accept failed|Unable to open|numa_balancing|ibv_get_device_list}
"""
# Logged at error level by jobs that go on to finish.
_HARMLESS_ERRORS = """
    Unable to register {cuDNN|cuFFT|cuBLAS} factory
    {may be stuck|is unstuck|slow_operation_alarm|is taking a while|Very slow compile}
    {Delay kernel timed out|Skipping the delay kernel|Registers are spilled}
    {buffer_comparator.cc|Results do not match the reference|Results mismatch between different}
    conv_algorithm_picker.cc ... {Device:|Platform:|Driver:|Runtime:|cudnn version:|cudnn-conv}
    {xtile_compiler.cc|fusion_emitter.cc} ... {Fusion:|Computation:}
    {Involuntary full rematerialization|circular simplification loop|Failed to parse int literal}
    {arguments ... exceeds the base limit|Loading XLA:CPU AOT result|profile_guided_latency_estimator}
    {*** WARNING ***|You are using ptxas|Could not get kernel mode driver version|cuda_diagnostics.cc}
    {failed call to cuInit|Nvml call failed with 3|hwloc_set_|hugepage_text.cc|could not open file to read NUMA}
    {cupti_tracer.cc|cupti_error_manager.cc|Can't import tensorflow.python.profiler|Another profiling session}
    {Other threads are currently calling into gRPC|oauth_fetch|check for SO_REUSEPORT|grpc_wait_for_shutdown}
    {file_system_monitor.cc|connection to the metrics exporter|meta_optimizer.cc|tf2tensorrt}
    Unable to initialize backend {'tpu|'rocm|'plugin|'METAL}
    {will retry|retrying|will try again}
    {code for hash|Failed to detect the name of this notebook|Error reading persistent compilation cache}
"""

Kind = Literal["proof", "hint", "notice", "stuck", "unstuck", "failure", "harmless"]
Entry = tuple[Phrase, Kind, str]  # with its cause
_START = 8  # how many of a phrase's first letters are indexed


@functools.cache
def phrases() -> list[Entry]:
    sources: list[tuple[str, Kind, str]] = [
        *((rule.proofs, "proof", rule.cause) for rule in RULES),
        *((rule.hints, "hint", rule.cause) for rule in RULES),
        *((rule.notices, "notice", rule.cause) for rule in RULES),
        (_MAYBE_STUCK, "stuck", ""),
        (_UNSTUCK, "unstuck", ""),
        (_FAILURES, "failure", ""),
        (_HARMLESS_NCCL_WARNINGS, "harmless", ""),
    ]
    return [(phrase, kind, cause) for text, kind, cause in sources for phrase in parse(text)]


def found_in(text: bytes, start: int, stop: int) -> Iterator[tuple[Kind, str, int]]:
    """Yields the kind, cause and offset of each phrase that begins between `start` and `stop`."""
    pattern, by_start = _index()
    for letters in dict.fromkeys(pattern.findall(text, start, stop + _START)):
        for phrase, kind, cause in by_start[letters]:
            if phrase.parts[-1] in text and (span := phrase.find(text, start, stop)):
                yield kind, cause, span[0]


def is_harmless_error(text: bytes) -> bool:
    return any(p.parts[0] in text and p.find(text, 0, len(text)) for p in _harmless_errors())


@functools.cache
def _harmless_errors() -> list[Phrase]:
    return list(parse(_HARMLESS_ERRORS))


@functools.cache
def _index() -> tuple[re.Pattern[bytes], dict[bytes, list[Entry]]]:
    """Indexes phrases by their shortest known prefix, which is the one the pattern matches."""
    starts = {entry[0].parts[0][:_START] for entry in phrases()}
    by_start: dict[bytes, list[Entry]] = {}
    for entry in phrases():
        beginnings = (entry[0].parts[0][:length] for length in range(1, _START + 1))
        by_start.setdefault(next(filter(starts.__contains__, beginnings)), []).append(entry)
    return re.compile(b"(?=(" + any_of(sorted(by_start)) + b"))"), by_start
