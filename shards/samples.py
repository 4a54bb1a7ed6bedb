"""The images of a source, before they are packed."""

from dataclasses import dataclass, field
from pathlib import Path

DEMO = "demo"  # the source of generated images
GOOD = "good"
SPLITS = ("train", "val", "test")


@dataclass(slots=True)
class Sample:
    image: Path
    name: str  # relative to the source, so that a pack does not depend on the source's location
    label: str | None  # None: derived from the mask
    split: str | None = None  # None: assigned during packing
    masks: list[Path] = field(default_factory=list)  # mask images or annotation files
    category: str = ""
    domain: str = ""
    group: str = ""
    empty_masks: list[Path] = field(default_factory=list)  # of a good image: checked to mark nothing, and not packed


@dataclass
class Listing:
    """The samples of a source, and the conventions of its layout."""

    layout: str
    samples: list[Sample]
    masks_hold_ids: bool = False  # every nonzero mask value marks a defect
    test_fraction: float = 0.2  # fraction of the good images, if the source has no test split
    val_fraction: float = 0.2  # fraction of the remaining good images
    val_defects: float = 0.0  # fraction of the defective images
    ignored: list[str] = field(default_factory=list)  # "NAME: reason." for each file or directory that is left out
    # Inputs from which `list_source` computes `ignored`:
    metadata_files: set[Path] = field(default_factory=set)  # read, but neither an image nor a mask
    exclusion_reasons: dict[Path, str] = field(default_factory=dict)
