"""Everything between a request and its scores: validation, scheduling, caching and the model."""
