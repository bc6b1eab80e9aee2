"""The side of verify that runs inside a worker, and imports JAX."""
