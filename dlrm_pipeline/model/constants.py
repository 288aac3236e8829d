"""The constants of the forward pass, which torch and the kernels share. The kernels must not import torch."""

# A number or an id is hashed to a code of so many bits, by its remainder of the largest prime that fits.
CODE_BITS, CODE_PRIME = 28, 268_435_399
# A standardised number is clipped at so many standard deviations.
CLIP_DEVIATIONS = 5.0
# These keep a skewed target's prediction, and its logarithm, finite.
MAX_EXPONENT, MIN_PREDICTED_TARGET = 20.0, 1e-20
# A rate is pulled towards the overall one as if by so many more rows at that rate.
PRIOR_ROWS = 4.0
# An independent row's fold comes from a hash of its codes, with this modulus and this shift.
FOLD_PRIME, FOLD_SHIFT = 2**31 - 1, 1_234_567_891

# Some parameters are single numbers that must travel further than a layer's weights, at the same learning rate. Each is
# stored as a change from its usual value, which weight decay pulls it back to, and is multiplied by this.
GAIN = 5.0
