"""Opens, merges and compares reports."""
