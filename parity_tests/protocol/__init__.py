"""What the runner and a subject say to each other. docs/protocol.md is the manual."""

VERSION = 1
