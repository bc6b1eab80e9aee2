import atexit
import gc
import os
import tempfile

from jaxcomm.engine import environment

gc.set_threshold(100_000)  # tracing makes many objects, and little garbage
atexit.register(gc.freeze)  # nothing needs them taken apart at the end
if "COMPILED_ONCE" not in os.environ:  # the processes of pytest-xdist inherit it
    _programs = tempfile.TemporaryDirectory(prefix="jaxcomm-tests-")
    os.environ["COMPILED_ONCE"] = _programs.name
# Commands get the environment as it was.
USER_ENVIRONMENT = dict(os.environ)


def pytest_collection():
    """Tests that use JAX in this process get virtual devices.

    Not sooner, or the processes that pytest-xdist starts would inherit them as the user's.
    """
    os.environ.update(environment.for_workers(os.environ, 8, cpu_only=True))


def pytest_collection_modifyitems(items):
    """Slow tests start first, so that no process is left with one at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
