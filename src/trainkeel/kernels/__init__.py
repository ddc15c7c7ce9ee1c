"""What the loops in C share: their build, vectors, matrix products and dense layers."""
