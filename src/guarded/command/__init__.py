"""What the subcommands of `guarded` do. cli.py reads their arguments."""
