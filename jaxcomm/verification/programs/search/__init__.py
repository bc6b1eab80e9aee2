"""Diagnoses a failure: finds the card or the operation at fault, and a workaround."""
