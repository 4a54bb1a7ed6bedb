"""One training step: batch lookup, augmentation, forward, backward, gradient reduction and optimizer."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from accelerate.accelerator import Accelerator
from accelerate.utils import patch_environment
from torch import Tensor, nn

from distill import distributed
from distill.config import AugmentConfig, Config
from distill.data import TrainingData
from distill.device import copy_to_device
from distill.models import Model
from distill.models.base import Features
from distill.training.accelerator import compile_module
from distill.transforms import AUGMENT_NOISE_WIDTH, augment_images, preprocess
from shards.geometry import Geometry

BATCH_NORM_TILE_COUNT = 8


class LossModule(nn.Module):
    """Pixels to loss terms. Accelerate wraps this module, so the model itself scores in float32."""

    def __init__(self, model: Model, geometry: Geometry, augmentation: AugmentConfig) -> None:
        super().__init__()
        self.model, self.geometry, self.augmentation = model, geometry, augmentation.model_dump()
        self.noise_width = AUGMENT_NOISE_WIDTH + model.noise_width

    def forward(self, pixels: Tensor, noise: Tensor, targets: Features | None) -> dict[str, Tensor]:
        with torch.no_grad():
            augment = partial(augment_images, noise=noise[:, :AUGMENT_NOISE_WIDTH], **self.augmentation)
            images = preprocess(pixels, self.geometry, augment).contiguous(memory_format=torch.channels_last)
            targets = targets or self.model.teacher(images)
        return self.model.losses(images, targets, noise[:, AUGMENT_NOISE_WIDTH:])


class TrainingStep:
    """`run` reads only the tensors that `load_inputs` overwrites, so that a CUDA graph can replay it."""

    def __init__(
        self, config: Config, data: TrainingData, optimizer: torch.optim.Optimizer, accelerator: Accelerator
    ) -> None:
        self.config, self.data, self.optimizer, self.accelerator = config, data, optimizer, accelerator
        self.loss_module = LossModule(data.model, data.images.geometry, config.augment)
        # Accelerate would give DDP device_ids=[LOCAL_RANK], which is invalid if each rank sees only one GPU.
        with patch_environment(ACCELERATE_BYPASS_DEVICE_MAP="true"):
            self.module = accelerator.prepare_model(self.loss_module)
        self.is_distributed = self.module is not self.loss_module
        self.term_names: list[str] = []

        batch_size, device = config.train.batch_size // distributed.get_world_size(), data.device
        self.rank_slice = slice(distributed.get_rank() * batch_size, (distributed.get_rank() + 1) * batch_size)
        self.generator = torch.Generator(device)
        self.indices = torch.zeros(batch_size, dtype=torch.int64, device=device)
        self.pixels = torch.zeros(batch_size, *data.images.geometry.window, 3, dtype=torch.uint8, device=device)
        # Drawn for the global batch, so that a sample's masks and crops do not depend on its rank.
        self.noise = torch.zeros(config.train.batch_size, self.loss_module.noise_width, device=device)
        if self.is_distributed:
            self._allocate_gradients()

    def compile(self) -> None:
        compile_module(self.loss_module)

    def load_inputs(self, step: int, indices: np.ndarray, pixels: np.ndarray | None, learning_rate: float) -> None:
        """`pixels` is None if the training tiles are cached on the device."""
        self.indices.copy_(copy_to_device(torch.from_numpy(indices), self.data.device))
        if pixels is not None:
            self.pixels.copy_(copy_to_device(torch.from_numpy(pixels), self.data.device))
        self.generator.manual_seed(int(np.random.SeedSequence([self.config.seed, step]).generate_state(1)[0]))
        self.noise.uniform_(generator=self.generator)
        for group in self.optimizer.param_groups:
            group["lr"].fill_(learning_rate)

    def run(self) -> Tensor:
        """Update the weights once, and return this rank's loss terms in the order of `term_names`."""
        self.optimizer.zero_grad(set_to_none=not self.is_distributed)
        pixels = self.pixels if self.data.pixels is None else self.data.pixels.index_select(0, self.indices)
        pass_count = self.config.train.accumulate
        inputs = pixels, self.noise[self.rank_slice], self.indices
        terms = []
        for index, micro_batch in enumerate(zip(*(tensor.chunk(pass_count) for tensor in inputs))):
            with nullcontext() if index == pass_count - 1 else self.accelerator.no_sync(self.module):
                terms.append(self._accumulate_gradients(*micro_batch))
        if scaler := self.accelerator.scaler:
            scaler.step(self.optimizer)
            scaler.update()
        else:
            self.optimizer.step()
        return torch.stack(terms).mean(0)

    def _accumulate_gradients(self, pixels: Tensor, noise: Tensor, indices: Tensor) -> Tensor:
        terms = self.module(pixels, noise, self.data.look_up_features(indices))
        self.accelerator.backward(terms["loss"] / self.config.train.accumulate)
        self.term_names = list(terms)
        return torch.stack([term.detach() for term in terms.values()])

    def _allocate_gradients(self) -> None:
        """Autograd accumulates into these in place, so they keep the strides of DDP's buckets."""
        for parameter in self.loss_module.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)


@contextmanager
def recompute_batch_norm_stats(data: TrainingData) -> Iterator[None]:
    """Within the block, batch norm layers hold the statistics of the current weights.

    The running statistics lag far behind early in a run, which would make a sweep stop trials at random.
    """
    model = data.model
    layers = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d) and layer.training]
    saved_states = [(layer.momentum, copy.deepcopy(layer.state_dict())) for layer in layers]
    if layers:
        indices = np.linspace(0, data.images.tile_count - 1, BATCH_NORM_TILE_COUNT).astype(int).tolist()
        images = preprocess(data.read_pixels(indices), data.images.geometry)
        for layer in layers:
            layer.momentum = 1.0
        with torch.no_grad():
            model.maps(images, model.teacher(images))
    yield
    for layer, (momentum, state) in zip(layers, saved_states):
        layer.momentum = momentum
        layer.load_state_dict(state)
