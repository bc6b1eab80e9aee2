"""The GPUs that XLA can compile for without having one, described as its compiler needs them."""

import re
from dataclasses import dataclass

from jaxcomm.core.errors import UsageError

# By compute capability: a multiprocessor's threads, float32 units, and shared memory in KiB, in all
# and for one block.
_CORES = {
    (7, 0): (2048, 64, 96, 96),
    (7, 5): (1024, 64, 64, 64),
    (8, 0): (2048, 64, 164, 163),
    (8, 6): (1536, 128, 100, 99),
    (8, 9): (1536, 128, 100, 99),
    (9, 0): (2048, 128, 228, 227),
    (10, 0): (2048, 128, 228, 227),
}


@dataclass(frozen=True)
class Card:
    name: str  # as CUDA gives it
    capability: tuple[int, int]
    cores: int
    memory_mib: int
    gigabytes_a_second: int
    cache_mib: int
    gigahertz: float

    @property
    def config(self) -> str:
        """Returns XLA's GpuTargetConfigProto as text, in fields that every release knows."""
        threads, units, shared, for_a_block = _CORES[self.capability]
        fields = {
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "threads_per_core_limit": threads,
            "shared_memory_per_block": 48 << 10,
            "shared_memory_per_block_optin": for_a_block << 10,
            "shared_memory_per_core": shared << 10,
            "core_count": self.cores,
            "fpus_per_core": units,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "memory_bandwidth": self.gigabytes_a_second * 10**9,
            "l2_cache_size": self.cache_mib << 20,
            "clock_rate_ghz": self.gigahertz,
            "device_memory_size": self.memory_mib << 20,
            "registers_per_core_limit": 1 << 16,
            "registers_per_block_limit": 1 << 16,
            "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*self.capability),
        }
        device = " ".join(f"{name}: {value}" for name, value in fields.items())
        return (
            f'gpu_device_info {{ {device} }} platform_name: "CUDA" '
            f'dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{self.name}"'
        )


CARDS = {
    "T4": Card("Tesla T4", (7, 5), 40, 14_930, 320, 4, 1.59),
    "V100": Card("Tesla V100-SXM2-16GB", (7, 0), 80, 16_151, 898, 6, 1.53),
    "V100-32": Card("Tesla V100-SXM2-32GB", (7, 0), 80, 32_494, 898, 6, 1.53),
    "A10": Card("NVIDIA A10", (8, 6), 72, 22_515, 600, 6, 1.695),
    "A6000": Card("NVIDIA RTX A6000", (8, 6), 84, 48_676, 768, 6, 1.8),
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 81_157, 2039, 40, 1.41),
    "A100-40": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 40_339, 1555, 40, 1.41),
    "A100-PCIe": Card("NVIDIA A100 80GB PCIe", (8, 0), 108, 81_037, 1935, 40, 1.41),
    "A800": Card("NVIDIA A800-SXM4-80GB", (8, 0), 108, 81_157, 2039, 40, 1.41),
    "A800-PCIe": Card("NVIDIA A800 80GB PCIe", (8, 0), 108, 81_037, 1935, 40, 1.41),
    "L4": Card("NVIDIA L4", (8, 9), 58, 22_478, 300, 48, 2.04),
    "L40S": Card("NVIDIA L40S", (8, 9), 142, 45_457, 864, 96, 2.52),
    "RTX4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 24_111, 1008, 72, 2.52),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 81_007, 3352, 50, 1.98),
    "H100-PCIe": Card("NVIDIA H100 PCIe", (9, 0), 114, 81_007, 2039, 50, 1.755),
    "H800": Card("NVIDIA H800", (9, 0), 132, 81_007, 3352, 50, 1.98),
    "H200": Card("NVIDIA H200", (9, 0), 132, 143_156, 4800, 50, 1.98),
    "B200": Card("NVIDIA B200", (10, 0), 148, 182_631, 7672, 126, 1.965),
    "GB200": Card("NVIDIA GB200", (10, 0), 152, 188_729, 7928, 129, 2.062),
}


def model_named(text: str) -> str:
    """Returns the key of a card, given that or CUDA's name in any spelling."""
    for model, card in CARDS.items():
        if _plain(text) in (_plain(model), _plain(card.name)):
            return model
    raise UsageError(f"--target {text!r} is not one of {', '.join(CARDS)}")


def _plain(name: str) -> str:
    return re.sub(r"nvidia|gb$|[^a-z0-9]", "", name.lower().strip())
