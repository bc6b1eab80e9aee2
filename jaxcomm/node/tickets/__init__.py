"""Reads the facts of a node from saved output of nvidia-smi."""
