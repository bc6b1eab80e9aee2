"""The rules that the facts of a node must meet."""
