"""The ops on NVIDIA GPUs. The kernels themselves are in `kernels/`, written in Triton."""
