"""SeqNN, the network of Basenji2 and Borzoi. Tensors are (batch, length, channels) throughout."""
