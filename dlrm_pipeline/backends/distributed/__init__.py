"""Training on several ranks under torchrun."""
