"""Gives a run of the user's code a working folder of its own, and guards the real one."""
