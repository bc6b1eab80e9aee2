"""What programs use inside a worker: JAX's backend, test data and comparisons."""
