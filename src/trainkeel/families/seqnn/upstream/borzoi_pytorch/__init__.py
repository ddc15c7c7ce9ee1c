"""The weights of the package borzoi-pytorch, in and out."""
