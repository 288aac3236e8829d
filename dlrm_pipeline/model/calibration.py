"""The correction that `calibrate` fits: a slope and a shift for each outcome's logit."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Calibration(nn.Module):
    """Logits [B] or [B, K] to corrected ones. It is stored in run.json, so it is no part of a state dict."""

    slopes: Tensor
    shifts: Tensor

    def __init__(self, slopes: Sequence[float], shifts: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("slopes", torch.tensor(slopes, dtype=torch.float32), persistent=False)
        self.register_buffer("shifts", torch.tensor(shifts, dtype=torch.float32), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.slopes + self.shifts
