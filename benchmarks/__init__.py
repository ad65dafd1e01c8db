"""What the guard costs, beside the alternatives. Run `python -m benchmarks --help`."""
