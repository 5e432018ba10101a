"""The WebGPU device: generated WGSL, run through wgpu."""
