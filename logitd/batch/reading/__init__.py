"""From a file of any supported kind to rows. `source.py` is the way in."""
