"""DNA to signal: sequences, their tracks, and SeqNN."""
