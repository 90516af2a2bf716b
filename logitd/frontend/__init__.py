"""Between callers and the engine: requests become jobs, and updates become results. HTTP and `LLM` share it."""
