"""All commands share this report, its pages, and the kinds of file that they may replace."""
