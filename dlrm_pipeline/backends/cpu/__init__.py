"""One set of numba kernels, for the fused training step and for scoring requests without torch."""
