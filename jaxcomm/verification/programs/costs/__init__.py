"""Measures what a program costs, where it runs or on a GPU that is not there."""
