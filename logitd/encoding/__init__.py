"""Replies as JSON bytes, written straight from score arrays. Nothing here imports FastAPI."""
