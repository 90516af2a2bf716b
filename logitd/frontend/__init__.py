"""Between callers and the engine: requests become tasks, and updates become results. HTTP and `LLM` share it."""
