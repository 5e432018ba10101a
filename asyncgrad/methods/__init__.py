"""The methods of Tensor that only build graphs, grouped by job."""
