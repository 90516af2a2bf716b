"""From results to a file of any supported form, and back for resuming. `output.py` is the way in."""
