"""The records that all features share, and the catalogs of checks and causes."""
