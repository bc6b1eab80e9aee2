"""Turns a user's function into a flat program, and makes variants of that."""
