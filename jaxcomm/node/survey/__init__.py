"""Reads the facts of a node, inside a worker and without JAX. It judges nothing."""
