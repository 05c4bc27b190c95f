"""What a check gives back, and the files that users keep."""
