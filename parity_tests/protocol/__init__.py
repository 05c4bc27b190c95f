"""This is what the runner and a subject say to each other. docs/protocol.md is the manual."""

VERSION = 1
DEVICE_VARIABLE = "AMP_PARITY_DEVICE"
