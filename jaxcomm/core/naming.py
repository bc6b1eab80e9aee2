"""Names cards so that a technician can find them, and so that CUDA can be told to use them."""

from collections.abc import Iterable
from typing import Any

from jaxcomm.core.causes import finding
from jaxcomm.core.node import Gpu
from jaxcomm.core.report import Finding, Severity
from jaxcomm.core.text import assignment


def name_card(gpu: Gpu) -> str:
    """Returns a name such as "GPU 1 (NVIDIA A100, GPU-1f3c..., PCI 0000:3b:00.0)"."""
    facts = [gpu.name] if gpu.name != Gpu.name else []
    facts += [gpu.uuid] if gpu.uuid else []
    facts += [f"PCI {gpu.pci_address}"] if gpu.pci_address else []
    if gpu.index is not None and gpu.ordinal not in (None, gpu.index):
        facts.append(f"nvidia-smi's GPU {gpu.index}")
    number = gpu.index if gpu.ordinal is None else gpu.ordinal
    title = "a GPU" if number is None else f"GPU {number}"
    return f"{title} ({', '.join(facts)})" if facts else title


def about_card(
    position: int, gpu: Gpu, cause: str, problem: str, severity: Severity, **rest: Any
) -> Finding:
    return finding(cause, f"{name_card(gpu)} {problem}", severity, devices=(position,), **rest)


def mask_of(gpus: Iterable[Gpu], user_mask: str | None = None) -> str:
    """Returns the setting that exposes only these GPUs. It prefers UUIDs, which ignore order."""
    gpus = list(gpus)
    if all(gpu.uuid for gpu in gpus):
        return _mask(gpu.uuid for gpu in gpus)
    ordinals = [gpu.ordinal for gpu in gpus if gpu.ordinal is not None]
    if len(ordinals) < len(gpus):
        return f"CUDA_DEVICE_ORDER=PCI_BUS_ID {_mask(gpu.index for gpu in gpus)}"
    entries = dict(enumerate(user_mask.split(","))) if user_mask else {}
    return _mask(entries.get(n, str(n)).strip() for n in ordinals)


def _mask(entries: Iterable[object]) -> str:
    return assignment("CUDA_VISIBLE_DEVICES", ",".join(map(str, entries)))
