"""Writes the programs of a sweep, as text."""
