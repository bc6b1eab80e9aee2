"""Spares the commands of most tests their costly steps, unless the test sets THOROUGH.

Each program is compiled only once, and the self-test passes at once. Where the chosen checks train
no MLP, Flax is left for any worker that needs it to import. Of NCCL's settings only one is tried as
a cure, unless the test sets ALL_CURES. Emulated GPUs get messages of an eighth of the size, and
as much less time to test memory, unless it sets FULL_SIZE.
"""

import atexit
import dataclasses
import gc
import os
import runpy
import sys

if not os.environ.get("THOROUGH"):
    gc.set_threshold(1_000_000)  # importing and tracing make many objects, and little garbage
    atexit.register(gc.freeze)  # taking JAX's objects apart is a quarter of a short script's time
    if "COMPILED_ONCE" in os.environ:
        import compile_once

        dataclasses.exec = compile_once.exec_source

        def shrink_work():
            if platforms := sys.modules.get("jaxcomm.core.platforms"):
                for name in ("message_bytes", "ballast_bytes", "timed_bytes"):
                    vars(platforms.CUDA)[name] //= 8
            if "engine.worker.fork_server" in sys.orig_argv:
                from jaxcomm.checks.programs.burn import short

                short._MEMORY_SECONDS /= 8  # beyond the memory that it must cover

        # By its path, as a worker must load jaxcomm itself.
        root = compile_once.__file__.rpartition("/tests/")[0]
        hook = runpy.run_path(f"{root}/jaxcomm/verification/startup/jaxcomm_import_hook.py")
        hook["after_jax"](compile_once.install)
        if "SOFTGPU_MACHINE" in os.environ and not os.environ.get("FULL_SIZE"):
            hook["after_jax"](shrink_work)
    words = {*sys.orig_argv[:4]}
    if {"verify", "gate", "bisect", "sweep"} & words:
        from jaxcomm.core.events import Outcome
        from jaxcomm.verification import self_test

        async def passes(*_):
            return Outcome(())

        self_test.ask_once = passes
    diagnoses = {"check", "burn", "accept", "jaxcomm.test_install"} & words
    if diagnoses and not os.environ.get("ALL_CURES"):
        from jaxcomm.diagnosis import advice

        def remedies(*arguments, everything=advice.remedies):
            found = everything(*arguments)
            return [each for each in found if not each.is_nccls or "P2P_DISABLE" in str(each)]

        advice.remedies = remedies
    chosen = " ".join(sys.orig_argv[3:]).partition("--only")[2]
    trains = any(word in chosen for word in ("shard.", "train-step", "mixed."))
    if chosen and not trains and "--launcher" not in str(sys.orig_argv):  # nodes must be alike
        from jaxcomm.checks import runner

        runner.PRELOAD = dataclasses.replace(runner.PRELOAD, libraries=("numpy", "jax"))
