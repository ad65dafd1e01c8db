"""Figures by module that tell how healthy a run is, and alerts when one nears a limit."""
