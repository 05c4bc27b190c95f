"""A driver makes the protocol's calls on a port, in a child. It has tensors, but no AMP logic."""
