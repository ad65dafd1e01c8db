"""Spikes and alerts in runs that train for real. Run `python -m benchmarks.training --help`."""
