"""Scoring the variants of a VCF by how they change a model's tracks."""
