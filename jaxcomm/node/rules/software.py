"""host.packages, host.settings and host.resources: the software and limits around the cards."""

import re
from collections.abc import Iterator

from jaxcomm.core.causes import finding
from jaxcomm.core.node import Host, Node
from jaxcomm.core.report import Finding, Severity
from jaxcomm.core.text import some

_PYTORCH_ONLY = re.compile(
    r"TORCH_NCCL_.*|NCCL_(BLOCKING_WAIT|ASYNC_ERROR_HANDLING|DESYNC_DEBUG|ENABLE_TIMING|TIMEOUT)"
)
_RISKY = {
    ("NCCL_COMM_BLOCKING", "0"): "CuPy cannot handle communicators that do not block",
    ("NCCL_COMM_ID", None): "every communicator will meet at this one address",
}
_SHM_MIB = 1000  # NVIDIA suggests 1 GB
_TEMP_MIB = 200  # XLA writes each GPU program there to assemble it
_MEMLOCK_KIB = 1 << 20


def vet_packages(node: Node) -> Iterator[Finding]:
    assert node.host is not None
    packages = node.host.packages
    if misfits := list(_misfits(node.host)):
        matters = node.gpus or misfits[0].startswith("jaxlib")
        summary = f"jax {packages['jax']} does not match the installed jaxlib or CUDA plugin"
        severity: Severity = "fail" if matters else "warn"
        yield finding("jax-plugin-mismatch", summary, severity, evidence=tuple(misfits))
    by_major: dict[str, list[str]] = {}
    for name in packages:
        if major := re.search(r"cu(?:da)?(\d\d)", name):
            by_major.setdefault(major[1], []).append(name)
    if len(by_major) > 1:
        summary = f"packages for CUDA {' and '.join(sorted(by_major))} are installed together"
        evidence = tuple(f"CUDA {n}: {', '.join(names)}" for n, names in sorted(by_major.items()))
        yield finding("mixed-cuda-packages", summary, "warn", evidence=evidence)


def _misfits(host: Host) -> Iterator[str]:
    from packaging.specifiers import SpecifierSet  # slow to import, and --from needs none of it
    from packaging.version import InvalidVersion, Version

    try:
        # A nightly build counts as the release that it leads to.
        found = {
            n: Version(Version(v).base_version) for n, v in host.packages.items() if "jax" in n
        }
    except InvalidVersion:
        return
    if "jax" in found and found.get("jaxlib", found["jax"]) > found["jax"]:
        yield f"jaxlib {found['jaxlib']} is newer than jax"
    else:
        for name, wanted in host.jax_requires.items():
            nightly = "dev" in wanted or "dev" in host.packages[name]
            if name in found and not nightly and found[name] not in SpecifierSet(wanted):
                yield f"{name} is {found[name]}; jax needs {wanted}"
    for plugin in (name for name in found if name.endswith("-plugin")):
        runtime = plugin.replace("-plugin", "-pjrt")
        if found.get(runtime, found[plugin]) != found[plugin]:
            yield f"{runtime} is {found[runtime]}, and {plugin} is {found[plugin]}"


def vet_settings(node: Node) -> Iterator[Finding]:
    assert node.host is not None
    # Without a GPU these settings do no harm here, but they travel with the job's scripts.
    severity: Severity = "warn" if node.gpus else "info"
    settings = [
        (name, value, f"{name}={value} (in {source})")
        for source, values in node.host.nccl_settings.items()
        for name, value in values.items()
    ]
    if idle := [shown for name, _, shown in settings if _PYTORCH_ONLY.fullmatch(name)]:
        summary = f"PyTorch's settings do nothing for JAX: {some(idle)}"
        yield finding("ineffective-setting", summary, severity)
    risks = []
    for name, value, shown in settings:
        if risk := _RISKY.get((name, value)) or _RISKY.get((name, None)):
            risks.append(f"{shown}: {risk}")
        if name == "NCCL_SOCKET_IFNAME" and not _names_an_interface(value, node.host.interfaces):
            summary = f"{shown} matches none of {some(node.host.interfaces)}"
            yield finding("network-interface", summary, severity)
    if risks:
        yield finding("risky-setting", "a setting can break NCCL", severity, evidence=tuple(risks))


def _names_an_interface(setting: str, interfaces: tuple[str, ...]) -> bool:
    """NCCL takes a list of prefixes; ^ excludes them, and = makes them whole names."""
    excludes, whole = setting.startswith("^"), setting.lstrip("^").startswith("=")
    entries = tuple(entry.partition(":")[0] for entry in setting.lstrip("^=").split(",") if entry)
    matches = (name in entries if whole else name.startswith(entries) for name in interfaces)
    return not (entries and interfaces) or any(match != excludes for match in matches)


def vet_resources(node: Node) -> Iterator[Finding]:
    host = node.host
    assert host is not None
    if host.temp_free_mib is not None and host.temp_free_mib < _TEMP_MIB:
        summary = f"the temporary folder {host.temp_folder} has {host.temp_free_mib} MiB free"
        yield finding("disk-full", summary, "warn")
    if len(node.gpus) > 1 and host.shm_free_mib is not None and host.shm_free_mib < _SHM_MIB:
        yield finding("shm-too-small", f"/dev/shm has {host.shm_free_mib} MiB free", "warn")
    limited = host.memlock_kib is not None and host.memlock_kib < _MEMLOCK_KIB
    if node.gpus and host.has_infiniband and limited:
        summary = f"a process may lock {host.memlock_kib:,} KiB, too little for InfiniBand"
        yield finding("memlock-limit", summary, "warn")
