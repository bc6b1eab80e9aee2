"""Builds Python environments with other releases of JAX, separate from the user's own."""
