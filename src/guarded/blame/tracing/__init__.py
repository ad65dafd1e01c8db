"""Follow non-finite values through eager operators, as they run."""
