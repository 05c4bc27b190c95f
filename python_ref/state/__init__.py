"""The specification: pure state machines, written to be read. Not an interface to build on."""
