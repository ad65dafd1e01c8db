"""The log of a training run, and the page that shows it."""
