"""Train every loss with every seed, and report whether the losses differ."""
