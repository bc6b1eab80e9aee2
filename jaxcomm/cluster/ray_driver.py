"""Runs all calls to Ray, in a process of its own: ray_driver.py ADDRESS PLATFORM list|start ...

An actor on each node reserves its GPUs, and runs the agent as its child. Ray says nothing when
that child ends, so the actors are polled. They end with this process, and their children with them.
"""

import importlib
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.2


class Parent:
    """The Ray actor that is the parent of one node's agent."""

    def __init__(self, root: str, arguments: list[str]) -> None:
        sys.path.insert(0, root)
        self._agent = importlib.import_module("jaxcomm.engine.tool").Tool(
            [sys.executable, *arguments]
        )

    def poll(self) -> str | None:
        """Says how the agent has ended, if it has."""
        status = self._agent.status
        return None if status is None else f"status {status}; {self._agent.output()[-400:]}"


def main(address: str, platform: str, action: str, *rest: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    del sys.path[0]  # this folder, which Ray would hand to its workers
    ray = importlib.import_module("ray")
    if address == "local":
        sys.exit("name a cluster that is running; jaxcomm does not start one")
    ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    gpus = {
        id_: 0 if platform == "cpu" else n["Resources"].get("GPU", 0) for id_, n in nodes.items()
    }
    if action == "start":
        _start(ray, json.loads(rest[0]), gpus, ["-c", *rest[1:]])
        return
    rows = [
        (node["NodeManagerHostname"], node["NodeManagerAddress"], id_, math.ceil(gpus[id_]))
        for id_, node in nodes.items()
    ]
    for row in sorted(rows):
        print("node", json.dumps(row), flush=True)
    for node in (node for node in ray.nodes() if node["NodeID"] not in nodes):
        print(f"left-out {node['NodeManagerHostname']} (Ray says it is dead)", flush=True)


def _start(ray: Any, ids: dict[str, str], gpus: dict[str, float], arguments: list[str]) -> None:
    strategies = importlib.import_module("ray.util.scheduling_strategies")
    root, actor = str(Path(__file__).parents[2]), ray.remote(Parent)
    polls, started = {}, set()
    for name, id_ in ids.items():
        there = strategies.NodeAffinitySchedulingStrategy(id_, soft=False)
        placed = actor.options(num_cpus=0, num_gpus=gpus.get(id_, 0), scheduling_strategy=there)
        parent = placed.remote(root, [*arguments, name])
        polls[name] = (parent, parent.poll.remote())
        if gpus.get(id_):
            _say("reserving", name, f"Ray has to free all its {gpus[id_]:g} GPUs")
    while polls:
        time.sleep(_POLL_SECONDS)
        asked = [answer for _, answer in polls.values()]
        ready = set(ray.wait(asked, num_returns=len(asked), timeout=0)[0])
        for name, (parent, answer) in [item for item in polls.items() if item[1][1] in ready]:
            try:
                ending = ray.get(answer, timeout=1)
            except ray.exceptions.RayError as error:
                ending = str(error)
            if ending is not None:
                _say("ended", name, ending)
                del polls[name]
                continue
            if name not in started:
                started.add(name)
                _say("started", name, "its actor is running")
            polls[name] = (parent, parent.poll.remote())


def _say(state: str, name: str, text: str) -> None:
    print(f"{state} {name}: {' '.join(text.split())[:500]}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
