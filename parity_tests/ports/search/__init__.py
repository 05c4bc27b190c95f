"""The search writes random programs.

Each has its own generator, seeded by its place. So the same seed gives the same programs on every
machine and with any versions of our dependencies, which is what lets a list pin them.
"""
