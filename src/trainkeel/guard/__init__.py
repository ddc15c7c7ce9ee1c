"""Keeps a run alive, and names what harmed it."""
