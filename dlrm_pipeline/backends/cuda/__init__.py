"""Training on CUDA: Triton kernels, a graph, and rows and metrics that stay on the device."""
