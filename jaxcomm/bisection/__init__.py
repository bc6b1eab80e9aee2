"""jaxcomm bisect: finds the first JAX release that gets a case wrong."""
