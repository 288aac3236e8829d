"""The fast step on CUDA: Triton kernels, a graph, and the choice among them."""
