"""The runner: it starts subjects, compares them with torch, and reports. It loads no libtorch."""
