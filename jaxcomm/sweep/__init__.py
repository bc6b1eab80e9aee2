"""jaxcomm sweep: searches the compiler for sharding bugs with generated programs."""
