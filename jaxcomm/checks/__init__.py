"""jaxcomm check and jaxcomm bandwidth, on one node."""
