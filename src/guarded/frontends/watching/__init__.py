"""Probes around a module that does not compile."""
