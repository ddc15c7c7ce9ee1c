"""Trying a potential where a simulation will take it: far from its data, and on a crystal."""
