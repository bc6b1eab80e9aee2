"""After a failure: the card or the operation at fault, and a workaround."""
