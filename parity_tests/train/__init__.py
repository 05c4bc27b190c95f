"""`amp-parity train`: whole models in Python and Java, compared after every step."""
