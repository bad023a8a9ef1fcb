"""Faults, injected into real training processes. `python -m tools.faults` runs them all."""
