"""Arguments, and bugs that act as a partitioner's do."""

import inspect

import jax
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

X = np.random.default_rng(0).standard_normal((16, 8), np.float32)
W = np.random.default_rng(1).standard_normal((8, 8), np.float32)

needs_explicit_axes = pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX has none")


def miscompiled(factor, unless_replicated=False):
    """The identity on one device. The partitioner makes it a multiplication."""
    identity = custom_partitioning(lambda x: x)

    def partition(mesh, arguments, _):
        given = arguments[0].sharding
        spared = unless_replicated and given.is_fully_replicated
        return mesh, lambda x: x if spared else x * factor, given, (given,)

    def follow(mesh, arguments, _):
        return arguments[0].sharding or NamedSharding(mesh, P())

    takes_a_rule = "sharding_rule" in inspect.signature(identity.def_partition).parameters
    rule = {"sharding_rule": "... -> ..."} if takes_a_rule else {}
    identity.def_partition(partition, infer_sharding_from_operands=follow, **rule)
    return identity


def outcome(report):
    return report.verdict, *(found.cause for found in report.findings)
