"""These judge the recordings of a loop, and ask for the further runs that they need."""
