"""The file commands: rows in, their results out, in order and resumable."""
