"""Reads the lines that jax.print_environment_info() prints before nvidia-smi's table."""

import re
from dataclasses import dataclass

from jaxcomm.core.node import Gpu
from jaxcomm.node.tickets import smi_values as values
from jaxcomm.node.tickets.reading import SEVERAL_NODES, without

_VERSION = re.compile(r"(?<![\w-])(jax|jaxlib|numpy|python): (\d[\w.+-]{0,60})")
_DEVICES = re.compile(
    r"device info: (?P<kind>[^\n,]{1,80})-\d{1,6}, (?P<local>\d{1,3}) local devices\"?"
    r"|jax\.devices \(\d{1,6} total, (?P<own>\d{1,3}) local\): \[(?P<old>\w{1,30})[^\]]{0,2000}\]?"
)
_NODE = re.compile(r"platform: uname_result\(system='\w*', node='([^'\n]{0,200})'")
_SETTING = re.compile(r"\b(?:JAX|XLA)_\w{1,80}=\S*")
_OTHER = re.compile(
    r"process_count: \d+|platform: uname_result\(.{0,600}?machine='\w*'\)"
    r"|(?:\| [^|\n]{1,60}\| )?\((?:main|default|tags/)[^)\n]{0,80}\)\s\[[^\]\n]{0,80}\]"
)


@dataclass(frozen=True)
class JaxInfo:
    versions: dict[str, str]
    gpus: tuple[Gpu, ...]  # those that JAX uses; it names only the first one's model
    other_platform: str | None  # the platform, if JAX uses no GPU
    cpu_wanted: bool


def read(text: str) -> tuple[JaxInfo | None, str]:
    versions, devices = list(_VERSION.finditer(text)), list(_DEVICES.finditer(text))
    if not devices and not {"jax", "jaxlib"} <= {version[1] for version in versions}:
        return None, text
    if len(set(_NODE.findall(text))) > 1:
        raise ValueError(SEVERAL_NODES)
    gpus: tuple[Gpu, ...] = ()
    platform = None
    if devices:
        last = devices[-1]
        if re.match(r"cuda|gpu|streamexecutorgpu", last["old"] or "", re.I):
            gpus = (Gpu(),) * int(last["own"])
        elif re.match(values.MODEL, last["kind"] or ""):
            gpus = (Gpu(last["kind"]), *(Gpu(),) * (int(last["local"]) - 1))
        else:
            platform = last["kind"] or re.sub("Device|TFRT_", "", last["old"]).lower()
    settings = list(_SETTING.finditer(text))
    cpu_wanted = any(re.match(r"JAX_PLATFORM(S|_NAME)=\W?cpu", each[0]) for each in settings)
    info = JaxInfo({match[1]: match[2] for match in versions}, gpus, platform, cpu_wanted)
    found = (*versions, *devices, *settings, *_OTHER.finditer(text))
    return info, without(text, (match.span() for match in found))
