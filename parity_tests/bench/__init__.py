"""`amp-parity bench`: the sides take turns within one run, and only ratios are judged."""
