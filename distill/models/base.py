"""The model interface of the trainer, the detector and the exporter."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from distill.models.holdout import Holdout
from distill.settings import Section, Settings
from shards.errors import UserError

Size = tuple[int, int]
Features = list[Tensor]


class FeatureBatch(NamedTuple):
    """The teacher's features of a batch of training tiles. Each tensor has one row for each tile."""

    features: Features
    sample_indices: Tensor  # the index of the tile's image in the training split
    group_ids: Tensor  # equal for the images of one physical part


class FeatureLoader(Protocol):
    """Yields the whole training split on each iteration, in the same order on every rank."""

    generator: torch.Generator  # on the CPU, seeded from `config.seed`
    tile_count: int
    # Each has one entry for each tile. The tiles of an image are consecutive.
    group_ids: Tensor
    image_ids: Tensor  # `get_image_id` of the tile's image
    category_ids: Tensor

    def __iter__(self) -> Iterator[FeatureBatch]: ...

    def sample(self) -> Iterator[Features]:
        """Yield the features of at most 256 evenly spaced tiles."""


class Model(nn.Module):
    """A frozen teacher and its students. Images are RGB, (B, 3, H, W), from 0 to 1."""

    name: ClassVar[str]
    Options: ClassVar[type[Section]] = Section  # the config's `model` section
    defaults: ClassVar[Settings] = {}
    presets: ClassVar[dict[str, Settings]] = {}
    size_multiple: ClassVar[int] = 32
    requires_gradient_steps: ClassVar[bool] = False  # true if a subclass overrides `losses`
    supports_holdout: ClassVar[bool] = False  # true if a subclass overrides `held_out_maps`
    resizable_buffers: ClassVar[tuple[str, ...]] = ()  # dotted names of the buffers whose shape `fit` sets

    teacher: nn.Module  # images -> Features
    holdout: Holdout  # only if `supports_holdout`; `fit` fills it
    frozen_modules: frozenset[str] = frozenset()
    students = 1
    noise_width = 0
    map_stride = 4

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.requires_gradient_steps = cls.losses is not Model.losses
        cls.supports_holdout = cls.held_out_maps is not Model.held_out_maps

    def __init__(self, options: Any, size: Size, pretrained: bool) -> None:
        """`pretrained` is false if the weights will be loaded from a saved run."""
        super().__init__()
        self.options = options
        self.register_load_state_dict_pre_hook(_resize_buffers)

    def fit(self, loader: FeatureLoader) -> None:
        """Fit the model to the training features, once, before any gradient step.

        A model without `losses` gets float32 features, as in scoring. Other models get the precision of training.
        """
        self.prepare(loader.sample())

    def prepare(self, features: Iterator[Features]) -> None:
        """Called by the default `fit`, with the teacher's features of an even sample of the training split."""

    def losses(self, images: Tensor, targets: Features, noise: Tensor) -> dict[str, Tensor]:
        """Return `loss`, then any terms to log, each a mean over the batch.

        `noise` is uniform, (B, noise_width). It must be the only randomness: it depends on the sample, not the rank.
        """
        raise NotImplementedError

    def maps(self, images: Tensor, targets: Features) -> Tensor:
        """Return anomaly maps, (B, students, H / map_stride, W / map_stride)."""
        raise NotImplementedError

    def held_out_maps(self, images: Tensor, targets: Features, group_ids: Tensor) -> Tensor:
        """Return `maps` as if the part that `group_ids`, (B,), gives for each tile had not been fitted.

        A model that overrides this is also fitted to the good validation images, and all good images set its threshold.
        """
        return self.maps(images, targets)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()  # keeps the teacher's batch norm statistics fixed
        for name in self.frozen_modules:
            self.get_submodule(name).eval()
        return self

    def freeze_module(self, name: str) -> None:
        """Exclude the submodule `name`, which is already trained, from training. `losses` then omits its terms."""
        self.get_submodule(name).requires_grad_(False).eval()
        self.frozen_modules |= {name}

    @classmethod
    def list_independent_modules(cls, options: Any) -> dict[str, Settings]:
        """Return the submodules whose training no other affects, each with the settings that train it alone.

        A sweep trains such a module once, and freezes it in the trials that share it.
        """
        return {}

    @classmethod
    def unused_options(cls, options: Any) -> set[str]:
        """Return the options that have no effect given the others. A sweep refuses to vary them."""
        return set()

    @classmethod
    def list_backbone_options(cls) -> list[str]:
        """Return each option `NAME` that selects a pretrained network. `NAME_weights` gives a local file for it."""
        return [name for name in cls.Options.model_fields if f"{name}_weights" in cls.Options.model_fields]

    @classmethod
    def check_size(cls, options: Any, size: Size) -> None:
        multiple = cls.size_multiple
        if any(side % multiple or side < 2 * multiple for side in size):
            height, width = (max(2, round(side / multiple)) * multiple for side in size)
            raise UserError(
                f"image.size: {cls.name} needs sides that are multiples of {multiple}, from {2 * multiple} up, "
                f"not {size[0]} {size[1]}. The nearest is {height} {width}."
            )


def _resize_buffers(model: Model, state_dict: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    """Give each of `model.resizable_buffers` the shape that it has in `state_dict`."""
    for name in model.resizable_buffers:
        buffer, stored = model.get_buffer(name), state_dict.get(prefix + name)
        if stored is not None and stored.shape != buffer.shape:
            module_name, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module_name), attribute, buffer.new_empty(stored.shape))
