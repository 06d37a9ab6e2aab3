"""CUDA, TensorRT and nvJPEG, and the kernels with their launchers."""
