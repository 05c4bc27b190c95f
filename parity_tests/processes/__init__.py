"""This package starts child processes and talks to them. The runner itself loads no libtorch."""
