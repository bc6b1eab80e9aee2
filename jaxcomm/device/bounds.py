"""Bounds of the calibrated test, in units of the type's epsilon. docs/method.md derives them."""

import math

_MANTISSA_BITS = {"float32": 23, "bfloat16": 7, "float16": 10}
# The most that one healthy device may be off. Float32 products also accumulate in float32, over
# hundreds of terms; half-precision products accumulate in float32 and round once.
_CEILING_EPSILONS = {"float32": 64, "bfloat16": 6, "float16": 6}
_SINGLE_DEVICE_MULTIPLE = 4


def single_device_bound(dtype: str) -> float:
    return _CEILING_EPSILONS[dtype] * _epsilon(dtype)


def sharded_bound(dtype: str, single_device_error: float, devices: int) -> float:
    """A multiple of one device's error, plus room for ring sums that round at every hop.

    The ceiling keeps a bad reference device from widening the bound.
    """
    measured = min(_SINGLE_DEVICE_MULTIPLE * single_device_error, single_device_bound(dtype))
    return measured + 2 * math.sqrt(devices) * _epsilon(dtype)


def _epsilon(dtype: str) -> float:
    return 2.0 ** -_MANTISSA_BITS[dtype]
