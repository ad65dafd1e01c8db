"""The ways to guard code that torch.compile does not hand to the backend."""
