import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shards.cache import open_dataset
from shards.dataset import ShardDataset
from shards.errors import UserError
from shards.samples import Listing, Sample
from shards.splits import UNUSED, assign_splits, get_min_validation_count, get_position
from shards.writer import PackOptions, pack_dataset
from tests.support import make_noise_image, run_cli, save_image

SEEDS = st.integers(0, 10_000)
PART_SIZES = st.tuples(st.integers(0, 4), st.sampled_from([0, 0, 0, 1, 2])).filter(any)  # (good, defective) images


def split_parts(part_sizes, seed, val_defects=0.0, given_split=None):
    """Return the samples of each part, keyed by its index as text. `part_sizes` holds (good, defective) counts."""
    parts = {
        str(index): [Sample(Path(), "", label, given_split) for label in ["good"] * good + ["crack"] * defective]
        for index, (good, defective) in enumerate(part_sizes)
    }
    assign_splits(parts, Listing("folders", []), val_defects, seed)
    return parts


def split_images(good_count, defect_count, seed):
    """Return the split of each good image, where every image is a part."""
    parts = split_parts([(1, 0)] * good_count + [(0, 1)] * defect_count, seed)
    return [parts[str(index)][0].split for index in range(good_count)]


@pytest.mark.parametrize(("good_count", "expected"), [(2, 1), (8, 2), (47, 9), (48, 19), (95, 19), (209, 19)])
def test_minimum_validation_count(good_count, expected):
    assert get_min_validation_count(good_count, good_count) == expected


@pytest.mark.parametrize(("fraction", "val_count"), [(None, 19), (0, 0), (0.001, 1), (0.1, 5), (0.9, 49)])
def test_val_fraction_gives_the_number_of_validation_parts(fraction, val_count):
    parts = {str(index): [Sample(Path(), "", "good", "train")] for index in range(54)}
    assign_splits(parts, Listing("mvtec", []), 0, 0, fraction)
    assert Counter(sample.split for (sample,) in parts.values()) == Counter(train=54 - val_count, val=val_count)


def test_val_fraction_changes_neither_the_test_split_nor_a_given_validation_split(dataset_directory):
    source = Path(shutil.copytree(dataset_directory / "train/good", "photos/good")).parent
    shutil.copytree(dataset_directory / "test/stain", "photos/bad")
    assert run_cli("pack", source, "all", "--val-fraction", 0) == 0
    default, whole = pack_dataset(source, Path("default")), ShardDataset(Path("all"))
    assert [r.name for r in whole.get_split("test")] == [r.name for r in default.get_split("test")]
    assert not whole.get_split("val") and open_dataset("all", PackOptions()).validates_on_training_images
    assert open_dataset("default", PackOptions(val_fraction=0)).records == default.records
    with pytest.raises(UserError, match="split already"):
        open_dataset("default", PackOptions(val_fraction=0.1))


@settings(max_examples=300)
@given(st.integers(2, 120), st.integers(0, 2), SEEDS)
def test_splits_have_their_minimum_counts(good_count, defect_count, seed):
    counts = Counter(split_images(good_count, defect_count, seed))
    assert counts["train"] >= 1
    assert counts["val"] >= (19 if good_count >= (60 if defect_count else 48) else 1)
    assert (counts["test"] >= 1) == (defect_count > 0 and good_count >= 3)


@settings(max_examples=300)
@given(st.integers(2, 120), st.integers(0, 60), st.integers(0, 1), SEEDS)
def test_new_images_move_no_image_from_training_to_test(good_count, added_count, defect_count, seed):
    assume(any(get_position(str(index), seed) >= 0.2 for index in range(good_count)))
    before = split_images(good_count, defect_count, seed)
    after = split_images(good_count + added_count, 1, seed)
    assert ("train", "test") not in zip(before, after)


@settings(max_examples=200)
@given(st.lists(PART_SIZES, min_size=1, max_size=30), st.lists(PART_SIZES, max_size=30), SEEDS)
def test_new_shots_and_defects_of_existing_parts_move_no_image_from_training_to_test(sizes, additions, seed):
    sizes = [(4, 0)] * 6 + [(max(good, 1), defective) for good, defective in sizes]
    assume(any(get_position(str(index), seed) >= 0.2 for index in range(6)))
    additions = [(0, 0)] * 6 + additions + [(0, 0)] * len(sizes)
    grown_sizes = [(size[0] + addition[0], size[1] + addition[1]) for size, addition in zip(sizes, additions)]
    before, after = split_parts(sizes, seed), split_parts(grown_sizes, seed)
    assert ("train", "test") not in [(before[key][0].split, after[key][0].split) for key in before]


@given(st.integers(300, 400), st.integers(1, 400), st.integers(0, 2), SEEDS)
def test_no_image_moves_once_the_minimum_counts_are_exceeded(good_count, added_count, defect_count, seed):
    before = split_images(good_count, defect_count, seed)
    assert split_images(good_count + added_count, 3 * defect_count, seed)[:good_count] == before


@given(st.integers(300, 400), SEEDS)
def test_first_defect_takes_its_test_images_from_validation(good_count, seed):
    moves = set(zip(split_images(good_count, 0, seed), split_images(good_count, 1, seed)))
    assert moves == {("train", "train"), ("val", "val"), ("val", "test")}


@given(st.integers(3, 120), st.integers(1, 5), SEEDS)
def test_further_defects_move_no_image(good_count, added_count, seed):
    assert split_images(good_count, 1, seed) == split_images(good_count, 1 + added_count, seed)


def test_large_dataset_has_the_documented_fractions():
    counts = Counter(split_images(10_000, 1, seed=0))
    assert counts == pytest.approx({"train": 6400, "val": 1600, "test": 2000}, abs=150)
    parts = split_parts([(1, 0)] * 10_000, seed=0, given_split="train")
    assert Counter(samples[0].split for samples in parts.values()) == pytest.approx(
        {"train": 8000, "val": 2000}, abs=150
    )


@settings(max_examples=200)
@given(st.lists(PART_SIZES, max_size=30), st.sampled_from([0, 0, 0.3, 0.9]), SEEDS)
def test_parts_stay_whole_and_defects_validate_only_on_request(sizes, val_defects, seed):
    sizes = [(1, 0)] * 3 + sizes
    parts = split_parts(sizes, seed, val_defects).values()
    assert all(len({sample.split for sample in samples} - {UNUSED}) <= 1 for samples in parts)
    assignments = {(sample.split, sample.label) for samples in parts for sample in samples}
    assert {("train", "good"), ("val", "good")} <= assignments
    assert ("train", "crack") not in assignments
    assert val_defects or ("val", "crack") not in assignments
    assert (("test", "crack") in assignments) == any(defective for _, defective in sizes)


@given(st.integers(2, 300), SEEDS)
def test_val_defects_moves_its_fraction_and_leaves_a_defect_to_test(defect_count, seed):
    parts = split_parts([(0, 1)] * defect_count + [(1, 0)] * 5, seed, val_defects=0.3)
    val_count = sum(parts[str(index)][0].split == "val" for index in range(defect_count))
    assert 1 <= val_count < defect_count
    assert val_count == pytest.approx(0.3 * defect_count, abs=2 * defect_count**0.5)


@given(SEEDS)
def test_part_with_most_of_the_images_trains(seed):
    assert split_parts([(50, 0)] + [(1, 0)] * 20 + [(0, 1)], seed)["0"][0].split == "train"


def test_single_part_is_split_by_image():
    assert {sample.split for sample in split_parts([(10, 0)], seed=0)["0"]} == {"train", "val"}


def test_two_groups_with_a_defect_are_refused():
    with pytest.raises(UserError, match="2 of the 3 groups"):
        split_parts([(45, 10), (15, 0)], seed=0)


def test_renaming_and_adding_files_keeps_the_splits_of_a_pack():
    for seed in range(24):
        save_image(f"photos/good/{seed}.png", make_noise_image(seed))
    save_image("photos/bad/0.png", make_noise_image(100))
    before = {record.digest: record.split for record in pack_dataset(Path("photos"), Path("before")).records}

    for seed in range(24):
        Path(f"photos/good/{seed}.png").rename(f"photos/good/frame-{100 - seed}.png")
    save_image("photos/bad/1.png", make_noise_image(101))
    after = {record.digest: record.split for record in pack_dataset(Path("photos"), Path("after")).records}
    assert before.items() < after.items()
