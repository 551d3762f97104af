"""A U-Net on a timm encoder."""

from typing import Annotated

import torch.nn.functional as F
from pydantic import Field, validate_call
from torch import Tensor, nn

from pneumo.config.keys import JsonDict
from pneumo.config.schema import Count
from pneumo.models.pretrained import compute_input_scaling, convert_timm_errors, fetch_weights, resolve_network
from pneumo.utils.errors import PneumoError, require_extra

STAGE_COUNT = 5


class UNet(nn.Module):
    """`decoder` has one width per upsampling stage. With fewer than five, the logits are upsampled bilinearly."""

    @validate_call
    def __init__(
        self,
        size: int,
        name: str,
        decoder: Annotated[list[Count], Field(min_length=1, max_length=STAGE_COUNT)],
        pretrained: bool = True,
        match_statistics: bool = True,
        standardised: bool = False,
        repositories: list[JsonDict] | None = None,
    ) -> None:
        super().__init__()
        require_extra("segmentation_models_pytorch", "unet")
        from segmentation_models_pytorch import Unet

        if size < 64:
            raise PneumoError(f"data.size={size} is too small for a U-Net: the minimum is 64")
        architecture, options = resolve_network(name, repositories)
        with convert_timm_errors(name):
            self.unet = Unet(
                f"tu-{architecture}",
                encoder_weights=pretrained or None,
                pretrained_cfg_overlay=fetch_weights(architecture, options) if pretrained else None,
                decoder_channels=[*decoder, *decoder[-1:] * (STAGE_COUNT - len(decoder))],
                in_channels=1,
                **options,
            )
            self.input_scale, self.input_shift = (
                compute_input_scaling(name, standardised, repositories) if match_statistics else (1.0, 0.0)
            )
        self.unet.decoder.blocks = self.unet.decoder.blocks[: len(decoder)]

    def forward(self, images: Tensor) -> Tensor:
        logits = self.unet(images * self.input_scale + self.input_shift)
        return logits if logits.shape == images.shape else F.interpolate(logits, images.shape[2:], mode="bilinear")
