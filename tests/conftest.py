import os

import pytest

from jaxcomm.engine import environment

# Commands get the environment as it was.
USER_ENVIRONMENT = dict(os.environ)
_COSTLY_FIXTURES = {"healthy", "hung", "known_bugs", "regressions"}


def pytest_collection():
    """Tests that use JAX in this process get virtual devices.

    Not sooner, or the processes that pytest-xdist starts would inherit them as the user's.
    """
    os.environ.update(environment.for_workers(os.environ, 8, cpu_only=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that share a costly fixture run in one process, and slow tests start first."""
    for item in items:
        for name in _COSTLY_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
