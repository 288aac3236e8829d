"""The correction that `calibrate` fits: a slope and a shift for each outcome's logit."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dlrm_pipeline.schema import Outcome


class Calibration(nn.Module):
    """Logits [B] or [B, K] to corrected ones. It is stored in run.json, so it is no part of a state dict."""

    slopes: Tensor
    shifts: Tensor

    def __init__(self, slopes: Sequence[float], shifts: Sequence[float], outcomes: Sequence[Outcome] = ()) -> None:
        super().__init__()
        names = [outcome.name for outcome in outcomes]
        self.parents = {k: names.index(one.given) for k, one in enumerate(outcomes) if one.given and not one.is_amount}
        """For each label that is given another, the number of that one. It is never made likelier than that one."""
        self.register_buffer("slopes", torch.tensor(slopes, dtype=torch.float32), persistent=False)
        self.register_buffer("shifts", torch.tensor(shifts, dtype=torch.float32), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits * self.slopes + self.shifts
        if not self.parents:
            return logits
        columns = list(logits.unbind(1))
        for number, parent in self.parents.items():
            columns[number] = torch.minimum(columns[number], columns[parent])
        return torch.stack(columns, 1)
