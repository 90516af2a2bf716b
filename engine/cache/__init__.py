"""Which cache slot holds which token, and what is known about it. The keys and values are the runner's."""
