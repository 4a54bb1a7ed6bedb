from pathlib import Path

import cv2
import numpy as np
import pytest

from shards import duplicates
from shards.duplicates import group_duplicates, summarize_image
from shards.images import decode_image
from shards.synthetic import add_synthetic_defect, draw_washer
from shards.writer import pack_dataset
from tests.support import DATA_DIRECTORY, make_noise_image, needs_real_data, read_csv, run_cli, save_image

SIDE = 192


def draw_parts(count):
    rng = np.random.default_rng(0)
    return [draw_washer(rng, SIDE)[0] for _ in range(count)]


def take_shots(parts, shot_count, max_shift=0, max_angle=0):
    """Return `shot_count` consecutive images of each part, each with its own pose, exposure and noise."""
    rng = np.random.default_rng(1)
    shots = []
    for part in parts:
        for _ in range(shot_count):
            transform = cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), rng.uniform(-max_angle, max_angle), 1)
            transform[:, 2] += rng.uniform(-max_shift, max_shift, 2)
            moved = cv2.warpAffine(part, transform, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
            exposed = moved * rng.uniform(0.7, 1.1) + rng.normal(0, 1, (SIDE, SIDE, 1))
            shots.append(exposed.clip(0, 255).astype(np.uint8))
    return shots


def group_images(images):
    return group_duplicates([summarize_image(image) for image in images])


@pytest.mark.parametrize(("part_count", "shot_count"), [(12, 5), (3, 12)])
def test_shots_of_a_moved_part_are_grouped(part_count, shot_count):
    shots = take_shots(draw_parts(part_count), shot_count, max_shift=6, max_angle=3)
    assert group_images(shots) == [index // shot_count * shot_count for index in range(len(shots))]


def test_shots_are_grouped_in_any_order_and_in_a_narrow_16_bit_range():
    shots = take_shots(draw_parts(12), 2, max_shift=4, max_angle=2)
    images = [shot.astype(np.uint16) + 30000 for shot in shots[::2] + shots[1::2]]
    assert group_images(images) == [*range(12), *range(12)]


@pytest.mark.parametrize("count", [2, 6, 40])
def test_distinct_parts_stay_distinct(count):
    assert group_images(draw_parts(count)) == list(range(count))


@pytest.mark.parametrize("other_count", [1, 3])
def test_blank_frames_and_other_products_do_not_join_distinct_parts(other_count):
    other_images = [np.zeros((SIDE, SIDE), np.uint8), *map(make_noise_image, range(other_count))]
    images = draw_parts(20) + other_images
    assert group_images(images) == list(range(len(images)))


def test_exact_copies_are_grouped_among_few_images():
    assert group_images([make_noise_image(0), make_noise_image(1), make_noise_image(0)]) == [0, 1, 0]


def test_each_image_has_a_bounded_number_of_candidates():
    fingerprints = [summarize_image(make_noise_image(seed)).fingerprint for seed in range(300)]
    candidates = duplicates._find_candidates(fingerprints, range(300))
    assert max(map(len, candidates.values())) == duplicates.NEAREST_COUNT + duplicates.DISTANT_COUNT + 2


def test_shots_of_one_part_share_a_split_or_are_reported_as_leaks():
    for index, shot in enumerate(take_shots(draw_parts(10), 3, max_shift=4)):
        save_image(f"photos/good/{index // 3}-{index % 3}.png", shot)
    dataset = pack_dataset(Path("photos"), Path("by-part"))
    assert len({record.part for record in dataset.records}) == 10
    assert len({(record.name.split("-")[0], record.part, record.split) for record in dataset.records}) == 10
    assert dataset.leaks == []

    assert run_cli("pack", "photos", "by-image", "--by-image") == run_cli("inspect", "by-image", "--out", "seen") == 0
    leaks = read_csv("seen/leaks.csv")
    assert leaks and all(row["path"].split("-")[0] == row["twin"].split("-")[0] for row in leaks)
    assert decode_image(Path("seen/contact-sheet.png")).std() > 20


def test_defective_shot_of_a_training_part_moves_nothing_and_is_reported():
    for index, part in enumerate(draw_parts(10)):
        save_image(f"photos/good/{index}.png", part)
    before = pack_dataset(Path("photos"), Path("before"))
    record = before.get_split("train")[0]
    defective_shot, _ = add_synthetic_defect(before.read_pixels(record), "stain", np.random.default_rng(0), 0.8)
    save_image("photos/bad/0.png", defective_shot)
    after = pack_dataset(Path("photos"), Path("after"))
    assert record.name in [each.name for each in after.get_split("train")]
    assert [(image.name, duplicate.name) for image, duplicate in after.leaks] == [("bad/0.png", record.name)]


@pytest.mark.extended
@needs_real_data
@pytest.mark.parametrize(
    ("name", "min_fraction", "max_fraction"),
    [
        ("magnetic-tile-by-image.csv", 0.8, 1),
        ("magnetic-tile-by-tile.csv", 0, 0.05),
        ("mvtec/bottle", 0, 0.05),
        ("mpdd/metal_plate", 0, 0.05),
    ],
)
def test_real_leaks_are_found_without_groups(name, min_fraction, max_fraction):
    source = DATA_DIRECTORY / name
    if source.is_file():
        rows = [f"{DATA_DIRECTORY / row['image']},{row['split']},{row['label']}" for row in read_csv(source)]
        source = Path("manifest.csv")
        source.write_text("\n".join(["image,split,label", *rows]))
    dataset = pack_dataset(source, Path("shards"))
    leak_count = sum(record.split == "test" and record.is_good for record, _ in dataset.leaks)
    assert min_fraction <= leak_count / sum(record.is_good for record in dataset.get_split("test")) <= max_fraction
