"""`amp-parity train` trains a model in Python and Java, and compares them after every step."""
