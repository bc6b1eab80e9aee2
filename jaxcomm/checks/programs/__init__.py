"""The checks themselves. They run inside workers, and import JAX."""
