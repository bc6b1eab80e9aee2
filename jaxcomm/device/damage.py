"""The ways in which a planted fault spoils an array of 32-bit elements."""

import jax.numpy as jnp
import numpy as np

from jaxcomm.models.problem import Array

SCALE_ERROR = 1e-4


def flip_bit(values: Array, rng: np.random.Generator, bits: range = range(32)) -> Array:
    words = values.copy().reshape(-1).view(np.uint32)
    # Flipping the sign of a zero would change no value.
    candidates = np.flatnonzero(words << 1)
    element = rng.choice(candidates) if candidates.size else 0
    words[element] ^= np.uint32(1 << int(rng.choice(bits)))
    return _like(values, words)


def put_nan(values: Array, rng: np.random.Generator) -> Array:
    floats = _floats(values).copy()
    floats[rng.integers(floats.size)] = np.nan
    return _like(values, floats)


def swap_halves(values: Array) -> Array:
    """Within each row, as a sum over examples would not notice rows that change places."""
    rows = values if values.ndim and values.shape[-1] > 1 else values.reshape(-1)
    return np.roll(rows, rows.shape[-1] // 2, axis=-1).reshape(values.shape)


@np.errstate(all="ignore")
def scale(values: Array, error: float = SCALE_ERROR) -> Array:
    return _like(values, _floats(values) * np.float32(1 + error))


@np.errstate(all="ignore")
def round_to_bfloat16(values: Array) -> Array:
    return _like(values, _floats(values).astype(jnp.bfloat16).astype(np.float32))


def damage_values(
    kind: str, values: Array, previous: Array, rng: np.random.Generator, bits: range = range(32)
) -> Array:
    """`previous` is what the same buffer held one round earlier. `bits` are those that may flip."""
    match kind:
        case "bitflip":
            return flip_bit(values, rng, bits)
        case "zeros":
            return np.zeros_like(values)
        case "stale":
            return previous
        case "swap":
            return swap_halves(values)
        case "nan":
            return put_nan(values, rng)
        case "scale":
            return scale(values)
        case "bf16":
            return round_to_bfloat16(values)
    raise ValueError(f"{kind} does not change values")


def _floats(values: Array) -> Array:
    return values.reshape(-1).view(np.float32)


def _like(values: Array, flat: Array) -> Array:
    return flat.view(values.dtype).reshape(values.shape)
