"""A worker that surveys the node. It never imports JAX."""

import os
from dataclasses import replace

from jaxcomm.core.events import Done, Phase
from jaxcomm.core.node import Node
from jaxcomm.engine.worker.channel import Channel
from jaxcomm.node.events import Survey
from jaxcomm.node.survey import host, libnccl


def main(channel: Channel) -> None:
    request = channel.receive()
    assert isinstance(request, Survey)
    channel.emit(Phase("read the host's settings", "host"))
    node = Node(host=host.describe_host(os.environ))
    channel.emit(node)
    try:
        from jaxcomm.node.survey import gpus
    except ImportError as error:
        channel.emit(replace(node, driver=replace(node.driver, error=f"no nvidia-ml-py: {error}")))
    else:
        for known in gpus.survey(node, os.environ, request.use_cuda, channel.emit):
            channel.emit(node := known)
    if node.gpus and request.use_cuda:
        channel.emit(Phase("load NCCL", "import"))
        channel.emit(replace(node, nccl=libnccl.find(os.environ)))
    channel.emit(Done())
