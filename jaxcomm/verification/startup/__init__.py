"""Loads jaxcomm into a user's process. This folder goes on that process's import path."""
