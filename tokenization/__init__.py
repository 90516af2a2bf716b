"""Text to ids and back: encoding, chat templates, token bytes, incremental text and stop strings."""
