"""The last step of a check says why a port fails. It may guess, since the verdict is given."""
