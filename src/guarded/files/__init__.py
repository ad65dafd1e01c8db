"""What guarded writes to disk: fault files, the run log and its report."""
