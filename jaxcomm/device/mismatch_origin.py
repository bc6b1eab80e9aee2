"""Works out where wrong values came from."""

from collections.abc import Mapping

import numpy as np

from jaxcomm.device.oracles import Expected, Tracer
from jaxcomm.device.shards import Share
from jaxcomm.models.problem import Array

STALE = "stale: these are the values of the round before"
_SAMPLE = 64
# A few values could match by chance.
_FEWEST_TO_TRACE = 4


def tracer(want: Expected, lookalikes: Mapping[str, Expected] | None = None) -> Tracer:
    """`lookalikes` maps a description to the values that such a slip would give."""

    def trace(leaf: str, share: Share, wrong: Array) -> str:
        values = share.values[wrong][:_SAMPLE]
        if values.size < _FEWEST_TO_TRACE:
            return ""
        for description, alike in (lookalikes or {}).items():
            if np.array_equal(values, alike[leaf][share.index][wrong][:_SAMPLE]):
                return description
        # Only payloads that use all bits are rare enough to be recognised elsewhere.
        if values.dtype.kind == "u" and np.isin(values, want[leaf]).all():
            return "misrouted: these values belong at another position"
        return ""

    return trace
