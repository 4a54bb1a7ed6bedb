"""Fits a `memory` model to false alarms and missed defects, and scores each photo without its own part."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distill.deployment.update_photos import Photo
from distill.inference.serialization import SavedModel
from distill.models.holdout import get_image_id
from distill.models.memory import CANDIDATE_COUNT, IMAGE, Memory
from distill.transforms import preprocess
from shards.errors import UserError
from shards.parallel import track_progress

MAX_GOOD_PATCH_COUNT = 32_000  # of one update; after a change of camera, every patch of a photo scores high
PROTOTYPES_PER_PHOTO = 16
MAX_PROTOTYPE_COUNT = 2048  # of one update
FOLD_COUNT = 10
WEIGHTS = (0.5, 1.0)
MIN_RELATIVE_GAIN, MIN_GAIN = 0.02, 0.002  # of the ranking error, for a weight to replace a lower one
SMOOTHING = 0.3  # of the ranking error, in standard deviations of the scores of good images


@dataclass(frozen=True)
class Measurement:
    """A photo's patch scores before the defect head, (tiles, h * w), and the residuals of those above its floor."""

    scores: Tensor
    residuals: Tensor
    prototypes: Tensor


class Corrector:
    """Changes the model of `saved` in place."""

    def __init__(self, saved: SavedModel) -> None:
        assert isinstance(saved.scorer.model, Memory)
        self.metadata, self.scorer, self.model = saved.metadata, saved.scorer, saved.scorer.model

    def add_good_photos(self, photos: Sequence[Photo]) -> None:
        tile_count = max(1, len(photos) * self.metadata.geometry.tile_count)
        tiles = (
            (patches, patches.new_tensor([[photo.group_id, get_image_id(photo.digest)]], dtype=torch.int64))
            for photo in track_progress(photos, "Fitting", len(photos))
            for patches in self._iterate_patches(photo)
        )
        self.model.add_good_tiles(tiles, max(1, MAX_GOOD_PATCH_COUNT // tile_count))

    def get_good_image_ids(self) -> set[int]:
        """Return the ids of the images that the model stores as good."""
        model = self.model
        return set(torch.cat([model.bank.ids[:, IMAGE], model.layout.ids[:, IMAGE], model.holdout.image_ids]).tolist())

    def drop_photos(self, photos: Sequence[Photo]) -> None:
        self.model.drop_images(torch.tensor([get_image_id(photo.digest) for photo in photos]).to(self.scorer.device))
        if len(self.model.bank.keys) < CANDIDATE_COUNT or (
            self.model.options.layout and not len(self.model.layout.ids)
        ):
            raise UserError(
                f"{len(photos)} training images are labeled bad, and too few good ones remain. Train again."
            )

    def measure_photo(self, photo: Photo) -> Measurement:
        """The prototypes are the residuals of the highest-scoring patches, within the mask if there is one."""
        model, group_ids = self.model, torch.tensor([photo.group_id], device=self.scorer.device)
        all_scores, high_residuals, candidates, candidate_scores = [], [], [], []
        for patches, is_marked in zip(self._iterate_patches(photo), self._get_patch_masks(photo), strict=True):
            scores, neighbors = model.measure(patches, group_ids)
            scores, residuals = scores[0], model.compute_residuals(patches, neighbors)[0].half()
            all_scores.append(scores)
            high_residuals.append(residuals[scores > model.head.floor])
            highest = scores[is_marked].argsort(descending=True)[:PROTOTYPES_PER_PHOTO]
            candidates.append(residuals[is_marked][highest])
            candidate_scores.append(scores[is_marked][highest])
        highest = torch.cat(candidate_scores).argsort(descending=True)[:PROTOTYPES_PER_PHOTO]
        return Measurement(torch.stack(all_scores), torch.cat(high_residuals), torch.cat(candidates)[highest].float())

    def score_measurement(self, measurement: Measurement) -> float:
        return self._score_images(self.model.head.rescore(measurement.scores, measurement.residuals))[0]

    def score_reference(self) -> dict[int, float]:
        """Return the held-out scores of the good images that the head keeps, by image id."""
        scores = self._score_images(self.model.head.rescore_reference())
        return dict(zip(self.model.holdout.image_ids.unique_consecutive().tolist(), scores))

    def score_holdout(self) -> dict[int, float]:
        """Like `score_reference`, but for all good images until the head changes."""
        holdout = self.model.holdout
        return dict(zip(holdout.image_ids.unique_consecutive().tolist(), self._score_images(holdout.maps.flatten(1))))

    def fit_head(
        self, defects: dict[Photo, Measurement], good_ids: dict[str | None, set[int]]
    ) -> dict[Photo, float] | None:
        """Add the prototypes of `defects` if that ranks held-out defects higher above the good images `good_ids`.

        Return the held-out scores of `defects`, or None if the head is unchanged.
        """
        head, group_ids = self.model.head, sorted({photo.group_id for photo in defects})
        if len(group_ids) < 2:
            return None
        previous_state = {name: tensor.clone() for name, tensor in head.state_dict().items()}
        folds = [set(group_ids[index::FOLD_COUNT]) for index in range(min(FOLD_COUNT, len(group_ids)))]
        count = max(1, MAX_PROTOTYPE_COUNT // len(defects))

        def set_prototypes(weight: float, held_out: Collection[int] = ()) -> None:
            new = [each.prototypes[:count] for photo, each in defects.items() if photo.group_id not in held_out]
            head.set_prototypes(torch.cat([previous_state["prototypes"], *new]), weight)

        scores = {photo: self.score_measurement(each) for photo, each in defects.items()}
        best_error, best_weight, best_scores = self._measure_error(scores, good_ids), 0.0, None
        for weight in WEIGHTS:
            scores = {}
            for fold in folds:
                set_prototypes(weight, fold)
                scores |= {photo: self.score_measurement(defects[photo]) for photo in defects if photo.group_id in fold}
            set_prototypes(weight)
            error = self._measure_error(scores, good_ids)
            if best_error - error > max(MIN_GAIN, MIN_RELATIVE_GAIN * best_error):
                best_error, best_weight, best_scores = error, weight, scores
        if best_scores:
            set_prototypes(best_weight)
            self.model.update_holdout()
        else:
            for name, tensor in previous_state.items():
                setattr(head, name, tensor)
        return best_scores

    def _measure_error(self, defect_scores: dict[Photo, float], good_ids: dict[str | None, set[int]]) -> float:
        """Return 1 - AUROC, with a sigmoid in place of each comparison, since a few defects give a coarse AUROC."""
        reference, errors = self.score_reference(), []
        for photo, score in defect_scores.items():
            own_scores = [value for image_id, value in reference.items() if image_id in good_ids[photo.category]]
            good_scores = torch.tensor(own_scores if own_scores[1:] else list(reference.values()))
            errors.append(((good_scores - score) / (SMOOTHING * good_scores.std() + 1e-9)).sigmoid().mean())
        return float(torch.stack(errors).mean())

    def _score_images(self, patch_scores: Tensor) -> list[float]:
        images = patch_scores.unflatten(1, (1, *self.model.grid)).split(self.metadata.geometry.tile_count)
        return [float(self.scorer.score_coarse_maps(maps)[0]) for maps in images]

    def _iterate_tiles(self, canvas: np.ndarray) -> Iterator[Tensor]:
        geometry = self.metadata.geometry
        for index in range(geometry.tile_count):
            yield preprocess(self.scorer.upload(canvas[geometry.get_tile_slices(index)][None]), geometry)

    def _iterate_patches(self, photo: Photo) -> Iterator[Tensor]:
        canvas = self.metadata.geometry.fill_ignored(photo.read_canvas(self.metadata))
        return (self.model.to_patches(self.model.teacher(tile)) for tile in self._iterate_tiles(canvas))

    def _get_patch_masks(self, photo: Photo) -> list[Tensor]:
        """Return which patches of each tile can show the defect."""
        geometry, mask = self.metadata.geometry, photo.read_canvas_mask(self.metadata)
        mask = np.ones(geometry.canvas, bool) if mask is None else mask
        mask = mask if geometry.ignored is None else mask & ~geometry.ignored
        tiles = self._iterate_tiles(mask[..., None].astype(np.uint8))
        return [F.max_pool2d(tile, self.model.map_stride).flatten() > 0 for tile in tiles]
