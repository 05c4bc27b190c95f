"""Random programs, and the shrinking of any program."""
