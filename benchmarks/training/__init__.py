"""Spikes, alerts and rewinds in real training. Run `python -m benchmarks.training --help`."""
