"""This looks at the numbers of a run, to say where they go wrong."""
