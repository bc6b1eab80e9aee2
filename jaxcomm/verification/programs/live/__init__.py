"""Runs inside the user's own process, and verifies each program that it runs on several devices."""
