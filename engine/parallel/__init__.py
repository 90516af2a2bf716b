"""Tensor parallelism: the first process has the engine, and the others repeat its calls on their shares."""
