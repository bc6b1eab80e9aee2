"""Sharded programs as users write them: correct ones, and a train step with planted slips."""
