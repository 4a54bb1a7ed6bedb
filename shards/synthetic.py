"""Synthetic defects, which rank models where no real defects are labeled, and the generated demo dataset."""

from pathlib import Path

import cv2
import numpy as np

from shards.images import write_png
from shards.samples import GOOD

DEFECT_TYPES = ("scratch", "stain", "patch")


def add_synthetic_defect(
    image: np.ndarray, defect_type: str, rng: np.random.Generator, strength: float, area: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of the uint8 RGB `image` with one defect, inside `area` if given, and the mask of the defect."""
    side = min(image.shape[:2])
    mask = _draw_defect_mask(image.shape[:2], defect_type, rng, area)
    if defect_type == "patch":  # the part's own surface, flipped and shifted
        shift = tuple(rng.integers(side // 8, side // 3, 2))
        fill = np.roll(image[::-1], shift, (0, 1)).astype(np.float32)
    else:
        is_brighter = image[mask].mean() < rng.uniform(60, 160)
        fill = image + np.float32(110 if is_brighter else -110) * rng.uniform(0.75, 1.25, 3).astype(np.float32)
    opacity = strength * cv2.GaussianBlur(mask.astype(np.float32), (0, 0), side / 250)[..., None]
    blended = image + opacity * (fill - image)
    return np.clip(np.rint(blended), 0, 255).astype(np.uint8), mask


def _draw_defect_mask(
    size: tuple[int, ...], defect_type: str, rng: np.random.Generator, area: np.ndarray | None
) -> np.ndarray:
    height, width = size
    side = min(height, width)
    if area is None:
        center = rng.uniform(0.2, 0.8, 2) * (width, height)
    else:
        center = np.flip(rng.choice(np.argwhere(area))).astype(float)
    canvas = np.zeros((height, width), np.uint8)
    if defect_type == "scratch":
        angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.3, 6))
        points = np.cumsum(np.c_[np.cos(angles), np.sin(angles)], axis=0) * side * rng.uniform(0.025, 0.06)
        cv2.polylines(canvas, [(center + points - points[2]).astype(np.int32)], False, 255, max(2, side // 85))
    else:
        angles = np.linspace(0, 2 * np.pi, 10, endpoint=False)
        radii = side * rng.uniform(0.04, 0.11) * rng.uniform(0.6, 1.3, (10, 1))
        cv2.fillPoly(canvas, [(center + radii * np.c_[np.cos(angles), np.sin(angles)]).astype(np.int32)], 255)
    return canvas > 0 if area is None else (canvas > 0) & area


def draw_washer(rng: np.random.Generator, side: int = 256) -> tuple[np.ndarray, np.ndarray]:
    """Return an image of a brushed steel washer with four bolt holes, and the mask of its metal."""
    y, x = np.mgrid[:side, :side] / side - 0.5 - rng.normal(0, 0.008, (2, 1, 1))
    radius = np.hypot(x, y)
    edge_distance = np.minimum(0.43 - radius, radius - 0.12)  # positive inside the metal
    for angle in rng.uniform(0, np.pi / 2) + np.arange(4) * np.pi / 2:
        hole_distance = np.hypot(x - 0.29 * np.cos(angle), y - 0.29 * np.sin(angle)) - 0.035
        edge_distance = np.minimum(edge_distance, hole_distance)

    grain = cv2.GaussianBlur(rng.normal(0, 16, (side, side)), (0, 0), sigmaX=3, sigmaY=0.6)
    bevel = 0.7 + 0.3 * np.clip(edge_distance / 0.015, 0, 1)
    metal = (165 + 35 * (x - y) + grain) * bevel
    coverage = np.clip(edge_distance * side, 0, 1)
    scene = coverage * metal + (1 - coverage) * 38
    gray = scene * rng.uniform(0.94, 1.06) + rng.normal(0, 1.5, (side, side))
    return np.clip(gray[..., None] * (0.96, 1.0, 1.05), 0, 255).astype(np.uint8), edge_distance > 0.01


def write_demo_dataset(directory: Path, train: int = 100, test: int = 16, side: int = 256, seed: int = 0) -> None:
    """Write one category in the MVTec layout, with `train` training images and `test` test images of each label."""
    rng = np.random.default_rng(seed)
    subsets = [("train", GOOD, train)] + [("test", label, test) for label in (GOOD, "scratch", "stain")]
    for split, label, count in subsets:
        for number in range(count):
            image, metal_mask = draw_washer(rng, side)
            if label != GOOD:
                image, mask = add_synthetic_defect(image, label, rng, rng.uniform(0.35, 0.8), metal_mask)
                write_png(directory / "ground_truth" / label / f"{number:03d}_mask.png", mask.astype(np.uint8) * 255)
            write_png(directory / split / label / f"{number:03d}.png", image)
