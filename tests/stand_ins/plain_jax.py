"""Runs scripts with JAX alone, to learn whether the installed release has their bugs."""

import json
import os
import runpy
import subprocess
import sys
import tempfile


def run_plainly(*paths):
    """Returns the exit status and the output of each script. JAX is imported once for all."""
    command = [sys.executable, __file__, *paths]
    env = {n: v for n, v in os.environ.items() if not n.startswith(("JAX_", "XLA_"))}
    env |= {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=600, check=True)
    return [tuple(json.loads(line)) for line in done.stdout.splitlines()]


if __name__ == "__main__":
    import jax  # noqa: F401

    for path in sys.argv[1:]:
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            if os.fork() == 0:
                for stream in (1, 2):
                    os.dup2(output.fileno(), stream)
                runpy.run_path(path, run_name="__main__")
                sys.stdout.flush()
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.wait()[1])
            output.seek(0)
            print(json.dumps([status, output.read()]), flush=True)
