"""A subject is a port or an oracle, as a child process that speaks the protocol."""
