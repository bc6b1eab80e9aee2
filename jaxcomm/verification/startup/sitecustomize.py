"""Hooks jaxcomm in as Python starts. Any Python may run this, so it must suit every version."""

import importlib
import os
import sys


def _run_the_users_own(here: str) -> None:
    path, ours = sys.path[:], sys.modules.pop("sitecustomize")
    sys.path[:] = [entry for entry in path if os.path.realpath(entry) != here]
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        sys.path.append(here)


def _load_jaxcomm(here: str) -> None:
    """Imports the jaxcomm that this file belongs to, without adding its folder to the path."""
    import importlib.util

    root = os.path.join(os.path.dirname(os.path.dirname(here)), "__init__.py")
    spec = importlib.util.spec_from_file_location("jaxcomm", root)
    assert spec is not None and spec.loader is not None
    sys.modules["jaxcomm"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["jaxcomm"])


def _observe() -> None:
    """Starts watching. A failure leaves the run without a verdict, but `import jax` still works."""
    try:
        importlib.import_module("jaxcomm.verification.programs.live.link").observe()
    except Exception as error:
        print("jaxcomm cannot watch this process:", repr(error), file=sys.stderr)


def _main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    if sys.version_info >= (3, 10):  # noqa: UP036
        _load_jaxcomm(here)
        hook = importlib.import_module("jaxcomm.verification.startup.jaxcomm_import_hook")
        hook.after_jax(_observe)
    _run_the_users_own(here)


if __name__ == "sitecustomize":
    _main()
