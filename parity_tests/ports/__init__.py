"""Compares ports with an oracle, and says why they differ. `core.check` is the way in."""
