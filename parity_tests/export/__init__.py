"""A user's own model: loading it, and writing it out for Java."""
