"""Each CUDA kernel, beside the Python module that launches it."""
