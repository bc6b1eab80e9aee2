"""The side of the engine that runs inside a worker."""
