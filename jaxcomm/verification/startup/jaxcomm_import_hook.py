"""Runs an action once JAX is imported. Importing JAX sooner would miss the user's settings."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_jax(action: Callable[[], object]) -> None:
    if "jax" in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(action))


class _Finder:
    """Hooks JAX's loader rather than the lookup, as libraries look for JAX without importing it."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._is_looking = action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "jax" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
