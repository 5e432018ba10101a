"""The `cpu` device: host memory, and kernels run with NumPy."""
