"""Starts, watches, replaces and ends worker processes, for every command."""
