"""The implementations under test, each a child process. The runner itself loads no libtorch."""
