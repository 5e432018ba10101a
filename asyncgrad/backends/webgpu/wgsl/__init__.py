"""Kernel descriptions in, WGSL out: a few skeletons with generated loads and stores. No device calls."""
