"""Devices. `base` is the interface, `cpu` and `cuda` are the tuned kernels, and `reference` defines them."""
