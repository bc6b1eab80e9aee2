"""jaxcomm gate: runs the user's code before and after an upgrade, and says what to do."""
