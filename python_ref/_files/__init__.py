"""This is the one way to write a file. It imports no torch, so that the runner can use it."""
