"""`export` loads a user's model, and writes it out for Java."""
