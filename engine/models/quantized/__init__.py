"""Quantised checkpoints, as they are published. Such a model means its dequantised weights."""
