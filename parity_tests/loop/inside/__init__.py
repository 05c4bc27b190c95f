"""This is put around the user's code while it runs, and writes down what it does."""
