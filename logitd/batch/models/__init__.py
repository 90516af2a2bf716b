"""What the commands need of a model, whether it is in this process or behind a server."""
