"""NVIDIA GPUs in the kernel's PCI tree, with the ACS and IOMMU settings that bear on them."""

import os
from pathlib import Path
from typing import Literal

from jaxcomm.core.node import PciGpu, pci_address

_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers
_EXTENDED_CAPABILITIES = 0x100
_ACS = 0x000D
_ACS_REDIRECTS = 0x4 | 0x8  # of requests and of completions
_PLAIN_PCI_CONFIG_BYTES = 256


def pci_gpus(sysfs: Path) -> tuple[PciGpu, ...]:
    return tuple(
        _describe(device.resolve(), sysfs)
        for device in sorted((sysfs / "bus/pci/devices").glob("*"))
        if _text(device / "vendor") == _NVIDIA and _text(device / "class").startswith(_GPU_CLASSES)
    )


def _describe(device: Path, sysfs: Path) -> PciGpu:
    bridges = {path.name: _redirects(path) for path in device.parents if pci_address(path.name)}
    driver = device / "driver"
    return PciGpu(
        address=device.name,
        driver=Path(os.readlink(driver)).name if driver.is_symlink() else None,
        acs_redirecting=tuple(bridge for bridge, state in bridges.items() if state),
        acs_unknown=tuple(bridge for bridge, state in bridges.items() if state is None),
        iommu=_iommu(device, sysfs),
    )


def _redirects(bridge: Path) -> bool | None:
    try:
        config = (bridge / "config").read_bytes()
    except OSError:
        return None
    if len(config) < _PLAIN_PCI_CONFIG_BYTES:
        return None  # only root may read past the first 64 bytes
    offset, seen = _EXTENDED_CAPABILITIES, set()
    while _EXTENDED_CAPABILITIES <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header == 0xFFFFFFFF:
            return None  # the bridge does not answer
        if header & 0xFFFF == _ACS:
            return bool(int.from_bytes(config[offset + 6 : offset + 8], "little") & _ACS_REDIRECTS)
        offset = (header >> 20) & 0xFFC
    return False


def _iommu(device: Path, sysfs: Path) -> Literal["none", "passthrough", "translating"] | None:
    if not (device / "iommu_group").exists():
        return "none" if (sysfs / "kernel").is_dir() else None
    kind = _text(device / "iommu_group/type")  # absent before Linux 5.11
    return "passthrough" if kind == "identity" else "translating" if kind[:3] == "DMA" else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
