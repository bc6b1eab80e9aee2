"""Finds the device, link or setting behind a failure, and proves a cure."""
