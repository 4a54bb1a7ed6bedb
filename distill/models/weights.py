"""Finds pretrained weights and loads them strictly into timm models."""

import argparse
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import timm
import torch
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from pydantic import AfterValidator
from safetensors.torch import load_file
from timm.models import clean_state_dict
from torch import Tensor, nn

from shards.dataset import hash_file
from shards.errors import UserError, format_suggestion

RANDOM = "random"
STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")  # as in timm, averages first
HUB_FILE = "model.safetensors"
MAE = {f"facebook/vit-mae-{size}": f"vit_{size}_patch16_224.mae" for size in ("base", "large")}
MAE_NAMES = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"^layernorm": "norm",
}


def _check_backbone_name(name: str) -> str:
    architecture, _, tag = name.partition(".")
    if name not in MAE and (architecture not in timm.list_models() or (tag and name not in _list_tags(architecture))):
        choices = _list_tags(architecture) or timm.list_models()
        raise ValueError(f"timm has no such backbone.{format_suggestion(name, choices)}".rstrip("."))
    return name


def _list_tags(architecture: str) -> list[str]:
    return timm.list_models(f"{architecture}.*", include_tags=True)


def _make_absolute(file: str) -> str:
    return file if file == RANDOM else str(Path(file).expanduser().absolute())


Backbone = Annotated[str, AfterValidator(_check_backbone_name)]
WeightsFile = Annotated[str, AfterValidator(_make_absolute)]


@dataclass(frozen=True)
class WeightSource:
    """Identifies the file that a backbone was loaded from."""

    sha256: str
    repository: str | None = None  # None for a local file
    revision: str | None = None


def create_backbone(name: str, file: str | None, pretrained: bool, **arguments: Any) -> Any:
    architecture = MAE.get(name, name)
    if name in MAE:
        arguments["norm_layer"] = partial(nn.LayerNorm, eps=1e-12)
    if not pretrained or file == RANDOM:
        return timm.create_model(architecture, **arguments)
    path, source = _find_local_file(Path(file)) if file else _find_hub_file(name)
    try:
        state, normalization = _read_checkpoint(path)
        _require_all_weights(architecture, state)
        overlay = {"state_dict": state, "custom_load": False, **normalization}
        backbone: Any = timm.create_model(architecture, pretrained=True, pretrained_cfg_overlay=overlay, **arguments)
    except Exception as error:
        raise UserError(f"{path}: does not hold plain weights for {name} ({describe_error(error)}).") from None
    backbone.weight_source = source
    return backbone


def list_weight_sources(model: nn.Module) -> dict[str, WeightSource]:
    """Return the source of each pretrained backbone, by the name of the child of `model` that holds it."""
    return {
        name.partition(".")[0]: source
        for name, module in model.named_modules()
        if isinstance(source := getattr(module, "weight_source", None), WeightSource)
    }


def _find_local_file(path: Path) -> tuple[Path, WeightSource]:
    if not path.is_file():
        raise UserError(f"{path}: no such weights file.")
    return path, WeightSource(hash_file(path))


def find_cached_weights(name: str) -> str | None:
    """Return the backbone's file in the hub's cache, without using the network."""
    cached = try_to_load_from_cache(_get_repository(name), HUB_FILE)
    return cached if isinstance(cached, str) else None


def _get_repository(name: str) -> str:
    repository = name if name in MAE else getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None)
    if not repository:
        raise UserError(f"{name} has no pretrained weights on the hub. Give a local file as its `_weights` option.")
    return repository


def _find_hub_file(name: str) -> tuple[Path, WeightSource]:
    repository = _get_repository(name)
    try:
        path = Path(find_cached_weights(name) or hf_hub_download(repository, HUB_FILE))
    except Exception as error:
        cause = describe_error(error.__cause__ or error)  # the hub wraps a connection error in a generic one
        raise UserError(
            f"The weights of {name} are not in the cache {constants.HF_HUB_CACHE} (set by HF_HOME), and the download "
            f"failed ({cause}). Run `distill fetch` with the same flags where there is a network, or give a local file."
        ) from None
    return path, WeightSource(hash_file(path), repository, revision=path.parent.name)  # snapshots/REVISION/FILE


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the weights, and the `mean` and `std` that timm's trainer was given, if any."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # the header's length, then JSON
    with torch.serialization.safe_globals([argparse.Namespace]):  # timm's trainer stores its flags in one
        checkpoint: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    state = clean_state_dict(next((checkpoint[key] for key in STATE_KEYS if checkpoint.get(key)), checkpoint))
    normalization = {}
    for name in ("mean", "std"):
        if values := getattr(checkpoint.get("args"), name, None):
            normalization[name] = tuple(torch.tensor(values, dtype=torch.float64).expand(3).tolist())
    return _convert_transformers_mae(state) or state, normalization


def _require_all_weights(name: str, state: Any) -> None:
    """When timm drops a classifier, it lets any other weight be missing too, and leaves that one random."""
    with torch.device("meta"):
        model: Any = timm.create_model(name, num_classes=0)
    translate = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", lambda state, model: state)
    heads = model.pretrained_cfg["classifier"]
    optional = ([heads] if isinstance(heads, str) else list(heads)) + ["decoder", "mask_token"]
    unmatched = set(model.state_dict()) ^ set(translate(dict(state), model))
    if mismatches := sorted(
        k for k in unmatched if not k.startswith(tuple(optional)) and "num_batches_tracked" not in k
    ):
        raise ValueError(f"{len(mismatches)} tensors are missing or unexpected, such as {mismatches[0]}")


def _convert_transformers_mae(state: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in state.items():
        if key.startswith("vit."):
            key = key.removeprefix("vit.")
            for pattern, name in MAE_NAMES.items():
                key = re.sub(pattern, name, key)
            renamed[key] = tensor
    for key in [key for key in renamed if ".query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    return renamed
