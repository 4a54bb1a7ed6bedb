"""Small defects on a part's structure, which the objective's benchmark compares with the objective's own."""

from collections.abc import Callable

import cv2
import numpy as np

# (float32 image, center as (x, y), radius in pixels, generator) -> (the image with the full defect, its uint8 mask)
type Generator = Callable[[np.ndarray, np.ndarray, float, np.random.Generator], tuple[np.ndarray, np.ndarray]]


def draw_defect(
    image: np.ndarray, defect_type: str, rng: np.random.Generator, strength: float, size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of the uint8 RGB `image` with one defect, and its mask. `size` is relative to the shorter side."""
    pixels = image.astype(np.float32)
    radius = max(1.5, size * min(image.shape[:2]))
    center = _sample_center(pixels, rng, defect_type in EDGE_DEFECT_TYPES)
    fill, mask = GENERATORS[defect_type](pixels, center, radius, rng)
    opacity = strength * cv2.GaussianBlur(mask.astype(np.float32), (0, 0), max(0.5, radius / 10))[..., None]
    return np.clip(np.rint(pixels + opacity * (fill - pixels)), 0, 255).astype(np.uint8), mask > 0


def _sample_center(image: np.ndarray, rng: np.random.Generator, is_on_edge: bool) -> np.ndarray:
    """Prefer positions near edges whose color differs from the border's, so that few defects land on a background."""
    side = min(image.shape[:2])
    smooth = cv2.GaussianBlur(image, (0, 0), side / 100)
    gradient = np.hypot(*np.gradient(smooth.mean(2)))
    edge_density = cv2.GaussianBlur(gradient, (0, 0), side / (100 if is_on_edge else 15))
    border_color = np.median(np.concatenate([smooth[0], smooth[-1], smooth[:, 0], smooth[:, -1]]), axis=0)
    weights = (edge_density * np.linalg.norm(smooth - border_color, axis=2)).astype(np.float64) ** 2 + 1e-9
    margin = side // 16
    inner_weights = weights[margin:-margin, margin:-margin]
    index = rng.choice(inner_weights.size, p=inner_weights.ravel() / inner_weights.sum())
    return np.array(np.unravel_index(index, inner_weights.shape))[::-1] + margin


def _draw_blob(image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 10, endpoint=False)
    points = center + radius * rng.uniform(0.6, 1.3, (10, 1)) * np.c_[np.cos(angles), np.sin(angles)]
    return cv2.fillPoly(np.zeros(image.shape[:2], np.uint8), [np.rint(points).astype(np.int32)], 1)


def _shift_brightness(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    is_brighter = image[mask > 0].mean() < rng.uniform(40, 140)
    return image + np.float32(80) if is_brighter else image * np.float32(0.35)


def _create_spot(
    image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    mask = _draw_blob(image, center, radius / 2 + 0.75, rng)
    return _shift_brightness(image, mask, rng), mask


def _create_crack(
    image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.4, 7))
    points = np.cumsum(np.c_[np.cos(angles), np.sin(angles)], axis=0) * radius * 0.6
    vertices = np.rint(center + points - points[3]).astype(np.int32)
    thickness = max(1, min(image.shape[:2]) // 160)
    mask = cv2.polylines(np.zeros(image.shape[:2], np.uint8), [vertices], False, 1, thickness)
    return _shift_brightness(image, mask, rng), mask


def _create_tint(
    image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    gains = rng.permutation([0.65, 0.85, 1.1]).astype(np.float32)
    return image * gains, _draw_blob(image, center, radius, rng)


def _create_roughness(
    image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    noise = cv2.GaussianBlur(rng.normal(size=image.shape[:2]).astype(np.float32), (0, 0), min(image.shape[:2]) / 200)
    return image + 30 * (noise / noise.std())[..., None], _draw_blob(image, center, radius, rng)


def _create_erasure(
    image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    return cv2.GaussianBlur(image, (0, 0), radius), _draw_blob(image, center, radius, rng)


def _create_displacement(
    image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    angle = rng.uniform(0, 2 * np.pi)
    shift = np.rint(1.2 * radius * np.array([np.cos(angle), np.sin(angle)])).astype(int)
    return np.roll(image, tuple(shift), (0, 1)), _draw_blob(image, center, radius, rng)


def _create_warp(
    image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate the pixels around `center`, by an angle that falls to zero at 1.5 times `radius`."""
    rows, columns = np.indices(image.shape[:2])
    offsets = columns - center[0] + 1j * (rows - center[1])
    falloff = np.clip(1 - np.abs(offsets) / (1.5 * radius), 0, 1)
    sources = offsets * np.exp(1j * rng.choice([-2, 2]) * falloff)
    source_x, source_y = (sources.real + center[0]).astype(np.float32), (sources.imag + center[1]).astype(np.float32)
    warped = cv2.remap(image, source_x, source_y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    return warped, (falloff > 0.1).astype(np.uint8)


def _create_transplant(
    image: np.ndarray, center: np.ndarray, radius: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Paste the detail of another position of the part, at the brightness of this one."""
    shift = center - _sample_center(image, rng, is_on_edge=True)
    source = np.roll(image, tuple(shift[::-1]), (0, 1))
    return source + cv2.GaussianBlur(image - source, (0, 0), radius), _draw_blob(image, center, radius, rng)


GENERATORS: dict[str, Generator] = {
    "spot": _create_spot,
    "crack": _create_crack,
    "tint": _create_tint,
    "roughness": _create_roughness,
    "transplant": _create_transplant,
    "erasure": _create_erasure,
    "displacement": _create_displacement,
    "warp": _create_warp,
}
EDGE_DEFECT_TYPES = ("erasure", "displacement", "warp")  # they change nothing on a plain surface
