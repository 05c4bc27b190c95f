"""The test bed. Its interface is the `amp-parity` command and the protocol; the rest is private."""
