"""The first step of a check decides what can be compared."""
