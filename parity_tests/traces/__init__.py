"""This is the one comparison of two training runs, which `compare` and `train` both use."""
