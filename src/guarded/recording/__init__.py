"""Only the first address of `guarded.testing.held_back`, which programs may import."""
