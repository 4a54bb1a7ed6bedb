"""Directory names with a fixed meaning, and the lookups that all layouts share."""

import re
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path

from shards.errors import UserError
from shards.files import is_output_directory
from shards.images import is_ignored_name, walk_images
from shards.samples import GOOD
from shards.sources.inventory import has_image_suffix


def expand_spellings(names: str) -> tuple[str, ...]:
    """Split `names` at whitespace, and spell each with `_`, `-`, a space or nothing between its words."""
    spellings = (name.replace("_", separator) for name in names.split() for separator in ("_", "-", " ", ""))
    return tuple(dict.fromkeys(spellings))


# All names are lowercase.
GOOD_NAMES = expand_spellings(
    "good ok okay normal pass passed accept accepted conforming nominal healthy intact flawless gut io i.o. "
    "no_defect no_defects non_defect non_defective not_defective defect_free no_anomaly anomaly_free undamaged"
)
BAD_NAMES = expand_spellings(
    "bad defect defects defective ng n_ok ko anomaly anomalies anomalous abnormal fail failed reject rejected "
    "faulty no_good not_good not_ok non_conforming schlecht nio n.i.o."
)
MASK_NAMES = expand_spellings("ground_truth masks mask gt")
# Directly in a dataset these hold masks or annotations. Further down they can be defect types, such as bad/label/.
ANNOTATION_NAMES = ("annotations", "annotation", "labels", "label", "segmentation", "segmentations")
IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img", "jpegimages")
RUNS_DIRECTORY_NAME = "runs"
MIN_TYPO_SIMILARITY = 0.8
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories, other than hidden ones and the outputs of our commands."""
    visible_paths = (path for path in directory.iterdir() if not is_ignored_name(path.name))
    return sorted(path for path in visible_paths if path.is_dir() and not is_output_directory(path))


def filter_subdirectories(directory: Path, *names: str) -> list[Path]:
    """Return the subdirectories that have one of `names`, in any letter case."""
    return [path for path in list_subdirectories(directory) if path.name.lower() in names]


def find_subdirectory(directory: Path, *names: str) -> Path | None:
    """Return the subdirectory that has one of `names`. Raise `UserError` if there are several."""
    matches = filter_subdirectories(directory, *names)
    if len(matches) > 1:
        first, second = matches[:2]
        raise UserError(f"{directory}: both {first.name}/ and {second.name}/ are present. Merge them into one.")
    return matches[0] if matches else None


def list_image_files(*directories: Path | None) -> list[Path]:
    """Return the images below `directories`. A dead link without an image suffix is reported as left out."""
    paths = (path for directory in directories if directory for path in walk_images(directory))
    return list(filter(has_image_suffix, paths))


def get_relative_name(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix()


def get_directory_names(path: Path, root: Path) -> tuple[str, ...]:
    """Return the lowercase names of the directories between `root` and the file `path`."""
    return tuple(name.lower() for name in path.parts[len(root.parts) : -1])


def split_words(name: str) -> list[str]:
    """Split a snake_case, camelCase or spaced name into lowercase words, without digits and punctuation."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced_name.lower())


def normalize_label(name: str) -> str:
    return GOOD if name.lower() in GOOD_NAMES else name


@lru_cache
def could_mean_good(defect_type: str) -> bool:
    """Return whether `defect_type` resembles a good label, as `goood` and `ok_2` do."""
    if defect_type.lower() in BAD_NAMES:
        return False
    is_misspelled = bool(get_close_matches(defect_type.lower(), [GOOD], cutoff=MIN_TYPO_SIMILARITY))
    return is_misspelled or not {GOOD, "ok"}.isdisjoint(split_words(defect_type))


def check_nested_directories(path: Path, label_directory: Path, *, is_good: bool) -> None:
    """Raise `UserError` if a directory between `label_directory` and the image `path` contradicts `is_good`."""
    reserved_names = BAD_NAMES + MASK_NAMES if is_good else GOOD_NAMES
    names = path.parts[len(label_directory.parts) : -1]
    for index, name in enumerate(names):
        if name.lower() in reserved_names:
            raise UserError(
                f"{label_directory.joinpath(*names[: index + 1])}: every image below {label_directory} is labeled "
                f"{'good' if is_good else 'defective'}, which contradicts the name {name}/. "
                "Move this directory out, or rename it."
            )
