"""Checks that sharded JAX programs compute the right numbers. Importing it does not import JAX."""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["Report", "UsageError", "check", "verify"]

if TYPE_CHECKING:
    from jaxcomm.api import Report, UsageError, check
    from jaxcomm.verification.in_process import verify


def __getattr__(name: str) -> Any:
    # Workers import this package too, and must not pay for the supervisor.
    if name in __all__:
        import importlib

        module = "verification.in_process" if name == "verify" else "api"
        return getattr(importlib.import_module(f"jaxcomm.{module}"), name)
    raise AttributeError(f"module 'jaxcomm' has no attribute {name!r}")
