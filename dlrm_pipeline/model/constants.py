"""The constants of the forward pass, which torch and the kernels share. The kernels must not import torch."""

CODE_BITS = 28

CODE_PRIME = 268_435_399  # The largest prime below 2**28.
CLIP_DEVIATIONS = 5.0
MAX_EXPONENT = 20.0
MIN_PREDICTED_TARGET = 1e-20
# A rate is pulled towards the overall one as if by so many more rows at that rate.
PRIOR_ROWS = 4.0

FOLD_PRIME, FOLD_SHIFT = 2**31 - 1, 1_234_567_891
