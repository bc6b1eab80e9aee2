"""The pytest plugin. Until one of its options or its fixture is used, it does not touch JAX."""

import os
import sys
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from jax.sharding import Mesh

_OPTION = "--jaxcomm-devices"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("jaxcomm").addoption
    add(_OPTION, type=int, metavar="N", help="run JAX on N virtual CPU devices")
    add(
        "--jaxcomm-verify",
        action="store_true",
        help="fail a test if a program that it runs on several devices is wrong",
    )
    add(
        "--jaxcomm-allow",
        action="append",
        default=[],
        metavar="CAUSE[:NAME[:AXIS]]",
        help="do not fail a test for these findings; may repeat",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Applies the plugin's options before any conftest.py can start JAX."""
    asked = early_config.known_args_namespace
    if asked.jaxcomm_devices is not None:
        _use_virtual_devices(asked.jaxcomm_devices)
    if asked.jaxcomm_verify:
        from jaxcomm.verification.pytest_hooks import VerifyInTests

        early_config.pluginmanager.register(VerifyInTests(asked.jaxcomm_allow))


def _use_virtual_devices(count: int) -> None:
    from jaxcomm.core.options import MAX_VIRTUAL_DEVICES
    from jaxcomm.engine.environment import with_virtual_devices

    if not 1 <= count <= MAX_VIRTUAL_DEVICES:
        raise pytest.UsageError(f"{_OPTION} must be from 1 to {MAX_VIRTUAL_DEVICES}, not {count}")
    settings = with_virtual_devices(os.environ, count, cpu_only=True)
    for name in os.environ.keys() - settings.keys():
        del os.environ[name]
    os.environ.update(settings)
    if "jax" in sys.modules:  # another plugin has imported it, and it has read the environment
        sys.modules["jax"].config.update("jax_platforms", "cpu")


def pytest_sessionstart(session: pytest.Session) -> None:
    if (count := session.config.getoption(_OPTION)) is not None:
        import jax

        if jax.device_count() != count:
            raise pytest.UsageError(
                f"{_OPTION} {count} came too late: JAX has started with {jax.device_count()}"
            )


@pytest.fixture
def jaxcomm_mesh(request: pytest.FixtureRequest) -> "Mesh":
    """Returns a "data" x "model" mesh of all devices, or one with the sizes in its parameter."""
    import jax

    from jaxcomm.checks.programs.layouts import LAYOUTS
    from jaxcomm.verification.programs.tracing.layout import TooFewDevices, mesh_of

    advice = f"run pytest with {_OPTION} N"
    if jax.device_count() == 1:
        pytest.fail(f"JAX has one device, on which nothing is sharded: {advice}", pytrace=False)
    model, data = LAYOUTS["2d"].mesh_shape(jax.device_count()).values()
    try:
        return mesh_of(getattr(request, "param", {"data": data, "model": model}))
    except TooFewDevices as error:
        problem = f"{error}: {advice}"
    pytest.fail(problem, pytrace=False)
