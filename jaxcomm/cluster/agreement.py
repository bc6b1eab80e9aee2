"""--launcher env: each node has its own command line, and they must all ask for the same."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

import jaxcomm
from jaxcomm.core.causes import finding
from jaxcomm.core.options import Options
from jaxcomm.core.report import Finding
from jaxcomm.core.text import some

_OWN_TO_A_NODE = ("logs", "interface", "coordinator", "node_rank", "nodes", "hosts")
_FLAGS = {"burn": "the duration", "timing": "the sizes and runs", "diagnose": "the diagnosis"}


def asked_for(options: Options, nodes: int) -> dict[str, str]:
    """Describes what a node was asked to do, in words that can be compared and shown."""
    asked = {"the command": options.command, "jaxcomm": jaxcomm.__version__, "--nodes": str(nodes)}
    for name in (each.name for each in dataclasses.fields(options)):
        if name not in _OWN_TO_A_NODE:
            value = getattr(options, name)
            text = " ".join(sorted(map(str, value))) if isinstance(value, tuple) else str(value)
            flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
            asked[flag] = "not given" if value in (None, ()) else text
    return asked


def disagreement(asked: Mapping[str, Mapping[str, str]]) -> Finding | None:
    """Compares what was asked of each node, by its name."""
    lines, topics = [], []
    for topic in dict.fromkeys(topic for own in asked.values() for topic in own):
        nodes = defaultdict(list)
        for name, own in asked.items():
            nodes[own.get(topic, "unknown")].append(name)
        if len(nodes) > 1:
            topics.append(topic)
            lines.append(f"{topic}: " + "; ".join(f"{x} on {some(on)}" for x, on in nodes.items()))
    if not lines:
        return None
    what = "commands" if "the command" in topics else "options"
    summary = f"the {what} of the nodes differ, so nothing was run ({lines[0]})"
    return finding("command-mismatch", summary, evidence=tuple(lines))
