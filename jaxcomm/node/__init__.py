"""jaxcomm inventory and the host.* checks: the facts of a node, and their judgement."""
