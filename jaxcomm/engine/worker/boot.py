"""The script that a worker's interpreter starts: boot.py MODULE CHANNEL_FD STACK_FD.

It loads the jaxcomm that it belongs to without adding a folder to sys.path. So a bare checkout
works, and a stray jax.py beside it or in the working folder cannot shadow the real one.
"""

import faulthandler
import importlib
import importlib.util
import os
import sys


def main() -> None:
    module, channel_fd, stack_fd = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    faulthandler.enable(stack_fd)
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    root = os.path.dirname(os.path.dirname(here))
    spec = importlib.util.spec_from_file_location("jaxcomm", os.path.join(root, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["jaxcomm"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["jaxcomm"])
    channel = importlib.import_module("jaxcomm.engine.worker.channel").Channel(channel_fd, stack_fd)
    channel.serve(module)


if __name__ == "__main__":
    main()
