"""An ensemble of timm networks that train on the same batches."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, validate_call
from torch import Tensor, nn

from pneumo.config.keys import JsonDict
from pneumo.models.pretrained import TimmNetwork


class Ensemble(nn.Module):
    """One `TimmNetwork` for each of `names`. The other arguments apply to every member."""

    @validate_call
    def __init__(
        self,
        size: int,
        names: Annotated[list[str], Field(min_length=1)],
        pretrained: bool = True,
        frozen: bool = False,
        frozen_stages: NonNegativeInt = 0,
        match_statistics: bool = True,
        standardised: bool = False,
        outputs: int = 1,
        repositories: list[JsonDict] | None = None,
    ) -> None:
        super().__init__()
        self.ensemble_members = nn.ModuleList(
            TimmNetwork(
                size,
                name,
                pretrained=pretrained,
                frozen=frozen,
                frozen_stages=frozen_stages,
                match_statistics=match_statistics,
                standardised=standardised,
                outputs=outputs,
                repositories=repositories,
            )
            for name in names
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the mean logits. In training, return N×members×logits, since a shared loss would co-adapt members."""
        logits = torch.stack([member(images).float() for member in self.ensemble_members], 1)
        return logits if self.training else logits.mean(1)
