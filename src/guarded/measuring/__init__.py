"""What the guard costs: `guarded.benchmark`, and the instruments behind it."""
