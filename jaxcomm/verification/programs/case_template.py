"""The template of workers for cases. They need JAX alone, as an environment of bisect has it."""

from jaxcomm.engine.worker import fork_server
from jaxcomm.engine.worker.channel import Channel


def main(channel: Channel) -> None:
    fork_server.serve(channel, ("numpy", "jax"), "verification.programs.worker")
