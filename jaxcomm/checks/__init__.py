"""The commands check, burn and bandwidth, on one node."""
