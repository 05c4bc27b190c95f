"""`amp-parity loop` and `check_loop`: a user's training loop, run several times and held to laws.

Only `report` and `command` may be imported where torch must not be.
"""
