"""The default model, through training and prediction."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from distill import load, train
from distill.data import load_good_images, open_data
from distill.deployment.evaluate import load_split
from distill.inference.serialization import SavedModel
from distill.models.holdout import get_image_id
from distill.models.memory import GROUP, IMAGE, Bank, Memory, MemoryOptions
from shards.files import write_csv
from shards.geometry import Geometry
from shards.loader import ResizedImageDataset
from tests.distill.training.support import stop_at_first_sync
from tests.support import (
    ROOT,
    assert_same_weights,
    get_launcher_command,
    make_flags,
    make_test_config,
    run_process,
    save_image,
)


def test_every_good_image_sets_the_threshold_and_defects_are_found(memory_run, dataset_directory):
    metrics = memory_run.metrics
    assert metrics["calibration"]["images"] == 30
    assert metrics["test"]["image_auroc"] > 0.9 and metrics["test"]["pixel_auroc"] > 0.9
    assert load(memory_run.directory).predict(dataset_directory / "test/stain/000.png").verdict == "defect"


def test_stored_maps_equal_held_out_maps_and_exceed_plain_ones(memory_run):
    saved = SavedModel.load(memory_run.model_file)
    scorer, images = saved.scorer, load_good_images(load_split(saved.metadata, open_data(saved.config), "val"))
    indices = [i for i, record in enumerate(images.records) if not scorer.model.holdout.is_suspect(record.digest)][:4]
    canvases = scorer.upload(images.read_images(indices))
    with scorer.inference():
        held_out = scorer.compute_coarse_maps(canvases, scorer.upload(images.get_group_ids(indices)))
        plain = scorer.compute_coarse_maps(canvases)
    stored = scorer.model.holdout.get_maps([images.records[index].digest for index in indices])
    torch.testing.assert_close(stored, held_out, atol=1e-2, rtol=1e-3)
    assert (plain.mean((1, 2, 3)) < 0.9 * held_out.mean((1, 2, 3))).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_bank_scores_like_a_brute_force_search_without_the_own_part(seed):
    generator = torch.Generator().manual_seed(seed)
    patches, queries = torch.randn(200, 32, generator=generator).half().float(), torch.randn(9, 32, generator=generator)
    ids = torch.randint(5, (200, 2), generator=generator)
    bank = Bank(MemoryOptions(radius_weight=0), 32)
    bank.keep_rows(slice(0))
    bank.append(patches, ids)
    expected = torch.cdist(queries, patches[ids[:, GROUP] != 2]).topk(3, largest=False).values.mean(1)
    torch.testing.assert_close(bank.measure(queries, torch.tensor([2]))[0], expected)


def test_a_mislabeled_image_is_named_and_kept_out_of_the_bank(dataset_directory):
    shutil.copytree(dataset_directory / "train/good", "photos/train/good")
    shutil.copytree(dataset_directory / "test/good", "photos/test/good")
    shutil.copy(dataset_directory / "test/stain/001.png", "photos/train/good/mislabeled.png")
    config = make_test_config("memory", "photos")
    run = train(config, "run", quiet=True)
    first = run.metrics["calibration"]["excluded"][0]
    assert first["name"].endswith("mislabeled.png")
    (digest,) = (record.digest for record in open_data(config).records if record.name == first["name"])
    assert get_image_id(digest) not in load_file(run.model_file)["model.bank.ids"][:, IMAGE]
    assert load("run").predict("photos/train/good/mislabeled.png").score == pytest.approx(first["score"], rel=0.01)
    assert "mislabeled.png" in Path("run/report.html").read_text()


def draw_board(rng, colors):
    image = Image.new("RGB", (140, 140), (40, 110, 70))
    for index, color in enumerate(colors):
        x, y = np.array([42 + 56 * (index % 2), 42 + 56 * (index // 2)]) + rng.uniform(-1, 1, 2)
        ImageDraw.Draw(image).ellipse((x - 9, y - 9, x + 9, y + 9), color)
    return np.clip(np.asarray(image) + rng.normal(0, 3, (140, 140, 3)), 0, 255).astype(np.uint8)


def test_missing_and_swapped_components_are_rejected():
    rng, colors = np.random.default_rng(0), ["silver", "silver", "silver", "black"]
    for index in range(16):
        save_image(f"photos/train/good/{index}.png", draw_board(rng, colors))
    save_image("photos/test/good/0.png", draw_board(rng, colors))
    train(make_test_config("memory", "photos", {"image.size": 140, "data.by_image": True}), "run", quiet=True)
    detector = load("run")
    good, missing, swapped = (
        detector.predict(draw_board(rng, each)) for each in (colors, [(40, 110, 70), *colors[1:]], colors[::-1])
    )
    assert min(missing.score, swapped.score) > 1.5 * max(good.score, good.threshold)
    box = missing.boxes[0]
    assert box.x < 42 < box.x + box.width < 84 and box.y < 42 < box.y + box.height < 84


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_model(memory_run, dataset_directory, monkeypatch):
    config = make_test_config("memory", dataset_directory)
    stop_at_first_sync(config, "run")  # during the fit, which then starts again
    train(config, "run", quiet=True, finish=False)
    monkeypatch.setattr(Memory, "fit", lambda *_: pytest.fail("fitted again"))
    train(config, "run", quiet=True)
    assert_same_weights(memory_run.directory, "run")


@pytest.mark.slow
def test_two_ranks_fit_the_same_tiled_model_as_one_without_a_spill(dataset_directory, monkeypatch):
    settings = {"image.size": (56, 70), "image.tiles": (3, 2)}
    flags = make_flags("memory", dataset_directory, settings)
    run_process(*get_launcher_command(2), ROOT / "launch" / "train.py", *flags, "--out", "two")
    monkeypatch.setattr("distill.feature_loader.MAX_SPILL_BYTES", 0)
    run = train(make_test_config("memory", dataset_directory, settings), "one", quiet=True)
    assert run.metrics["test"]["pixel_auroc"] > 0.9
    assert_same_weights(Path("one"), Path("two"))


def test_the_images_of_a_single_lot_are_held_out_one_at_a_time(dataset_directory):
    rows = [(path, "train", "good", "lot1") for path in sorted(dataset_directory.glob("train/good/*"))]
    write_csv(Path("lot.csv"), ("image", "split", "label", "group"), rows)
    config = make_test_config("memory", "lot.csv")
    images = load_good_images(ResizedImageDataset(open_data(config), "val", Geometry(config.image.size)))
    assert len(set(images.get_group_ids(range(len(images))))) == len(rows)
