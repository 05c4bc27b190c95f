"""The one way to write a file. It imports no torch, so that the test bed's runner can use it."""
