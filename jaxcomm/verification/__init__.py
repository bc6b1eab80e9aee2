"""jaxcomm verify: compares the user's own sharded function with one device."""
