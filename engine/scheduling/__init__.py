"""Who runs in each step. All of it works on integers, and imports no torch."""
