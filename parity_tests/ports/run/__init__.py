"""The second step of a check runs programs on the oracle and on the ports."""
