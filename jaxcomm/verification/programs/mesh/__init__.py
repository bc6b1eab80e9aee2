"""Finds results that depend on the size of the mesh."""
