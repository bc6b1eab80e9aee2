"""On PYTHONPATH, this passes jaxcomm's self-test at once, which saves two seconds a command.

It serves tests of other things. test_changed_jax.py and the GPU tests run the real self-test.
"""

import os
import sys

if sys.orig_argv[2:3] == ["verification.programs.self_test"]:
    os.write(int(sys.orig_argv[3]), b'{"type": "Done"}\n')
    os._exit(0)
