"""A program with its arguments and their layout."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import Mesh


@dataclass(frozen=True)
class Sample:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    mesh: Mesh | dict[str, int] | None
    # One PartitionSpec, or pytree prefix of them, per argument, as for jax.jit.
    in_shardings: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
