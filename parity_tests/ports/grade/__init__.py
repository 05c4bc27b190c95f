"""The third step of a check gives the verdict. It only looks things up, and starts nothing."""
