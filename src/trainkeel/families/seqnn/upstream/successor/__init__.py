"""The params and the weights of Baskerville's PyTorch successor, which has other blocks."""
