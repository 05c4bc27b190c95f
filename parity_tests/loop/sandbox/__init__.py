"""A run in here sees its own writes, and changes nothing of the user's.

Landlock lets it write only in a scratch folder. A seccomp filter stops it at each call that names a
path, a socket or a process, and a tracer in the keeper leads that call into the run's own view of
the file system, or refuses it. None of this needs root or a user namespace.
"""

from parity_tests.loop.sandbox.libraries import adapt_libraries
from parity_tests.loop.sandbox.runs import Confined, Sandbox

__all__ = ["Confined", "Sandbox", "adapt_libraries"]
