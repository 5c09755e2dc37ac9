"""Tasks in the format of Harbor, which is that of Terminal-Bench."""
