"""Take a run back to a trusted snapshot when its weights have gone bad."""
