"""CuPy's NCCL, XLA and device_put behind one interface."""
