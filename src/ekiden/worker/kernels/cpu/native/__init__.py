"""The kernels' source. It is imported, and Numba with it, only when the cache holds no compiled copy."""
