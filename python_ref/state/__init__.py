"""The specification is pure state machines, written to be read. It is no public interface."""
