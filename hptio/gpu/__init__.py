"""GPUs: copying to and from them, and the CUDA kernels that decode and compute there."""
