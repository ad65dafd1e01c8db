"""Guard graphs that were traced without torch.compile."""
