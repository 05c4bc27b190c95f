"""`amp-parity bench` reports ratios of times. The sides take turns, since a machine drifts."""
