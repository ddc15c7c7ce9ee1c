"""Structures and interatomic potentials."""
