"""One level of the 2-D wavelet transform, as a convolution."""

from typing import Annotated

import pywt
import torch
import torch.nn.functional as F
from pydantic import AfterValidator
from torch import Tensor, nn

from shards.errors import format_suggestion


def _check_wavelet_name(name: str) -> str:
    if name not in (names := pywt.wavelist(kind="discrete")):
        raise ValueError(f"PyWavelets has no such discrete wavelet.{format_suggestion(name, names)}".rstrip("."))
    return name


WaveletName = Annotated[str, AfterValidator(_check_wavelet_name)]


class WaveletSplit(nn.Module):
    """`pywt.dwt2` in its `periodization` mode, the only one that halves even sides for every wavelet."""

    kernels: Tensor

    def __init__(self, name: str, channels: int) -> None:
        super().__init__()
        wavelet = pywt.Wavelet(name)
        low, high = (torch.tensor(taps[::-1]) for taps in (wavelet.dec_lo, wavelet.dec_hi))  # conv2d correlates
        bands = torch.stack([torch.outer(*pair) for pair in ((low, low), (high, low), (low, high), (high, high))])
        self.register_buffer("kernels", bands.repeat(channels, 1, 1)[:, None], persistent=False)
        self.padding = len(low) // 2 - 1

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """(B, C, H, W) -> cA, cH, cV, cD, each (B, C, H / 2, W / 2)."""
        for dim in (2, 3) if self.padding else ():  # unlike F.pad, this may wrap more than once
            side = features.shape[dim]
            wrapped_indices = torch.arange(-self.padding, side + self.padding, device=features.device) % side
            features = features.index_select(dim, wrapped_indices)
        bands = F.conv2d(features, self.kernels, stride=2, groups=features.shape[1])
        return bands.unflatten(1, (-1, 4)).unbind(2)
