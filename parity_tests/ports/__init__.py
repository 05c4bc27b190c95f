"""`amp-parity check` compares a port with an oracle. check.py has its steps in order."""
