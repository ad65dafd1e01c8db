"""Gradient norms, clipping and the protected optimizer, on one rank or many."""
