"""jaxcomm check --launcher: every node by itself, and then the nodes together."""
