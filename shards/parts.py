"""Which images of a category show one physical part, and which parts span splits."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from shards.duplicates import Pair, find_duplicates, label_components
from shards.samples import GOOD, SPLITS, Sample
from shards.validation import ValidatedSample


@dataclass
class Parts:
    """The parts of `samples`."""

    samples: list[Sample]
    keys: list[str]  # for each sample: a group name of its part, or else the digest of the part's first image
    duplicates: list[Pair]

    def group_samples(self) -> dict[str, list[Sample]]:
        samples_by_key = defaultdict(list)
        for key, sample in zip(self.keys, self.samples):
            samples_by_key[key].append(sample)
        return samples_by_key

    def get_clusters(self) -> dict[str, str]:
        """Return the part's key by sample name, for the duplicates that have no group."""
        shot_counts = Counter(self.keys)
        return {
            sample.name: key
            for key, sample in zip(self.keys, self.samples)
            if shot_counts[key] > 1 and not sample.group
        }


def find_parts(items: list[ValidatedSample]) -> Parts:
    """Join the declared groups and the duplicates among `items`.

    Test images and defects do not join the other images by similarity, so they cannot change which of those train.
    """
    trainable_items = [item for item in items if _is_trainable(item.sample)]
    items = trainable_items + [item for item in items if not _is_trainable(item.sample)]
    samples = [item.sample for item in items]
    summaries = [item.image for item in items]
    trainable_count = len(trainable_items)
    duplicates = find_duplicates(summaries[:trainable_count]) + find_duplicates(summaries, start=trainable_count)

    def must_join(first: int, second: int) -> bool:
        is_copy = summaries[first].digest == summaries[second].digest
        return is_copy or (first < trainable_count) == (second < trainable_count)

    joining_pairs = [pair for pair in duplicates if must_join(*pair)] + find_same_group_pairs(samples)
    first_indices = label_components(len(items), joining_pairs)
    group_names: dict[int, str] = {}
    for first_index, sample in zip(first_indices, samples):
        if sample.group:
            group_names.setdefault(first_index, sample.group)
    keys = [group_names.get(first_index, summaries[first_index].digest) for first_index in first_indices]
    return Parts(samples, keys, duplicates)


def _is_trainable(sample: Sample) -> bool:
    return sample.label == GOOD and sample.split != "test"


def find_same_group_pairs(samples: list[Sample]) -> list[Pair]:
    """Return pairs that connect each declared group, through its first training image if it has one."""
    grouped_indices = [index for index, sample in enumerate(samples) if sample.group]
    grouped_indices.sort(key=lambda index: samples[index].split != "train")
    first_indices: dict[str, int] = {}
    return [(first_indices.setdefault(samples[index].group, index), index) for index in grouped_indices]


def find_leaks(samples: list[Sample], duplicates: Iterable[Pair]) -> list[tuple[str, str]]:
    """Return the names of each image and another shot of its part in an earlier split, preferably in training."""
    earlier_shots: dict[str, Sample] = {}
    for first, second in [*duplicates, *find_same_group_pairs(samples)]:
        pair = samples[first], samples[second]
        if pair[0].split == pair[1].split or not all(sample.split in SPLITS for sample in pair):
            continue
        earlier, later = sorted(pair, key=lambda sample: SPLITS.index(str(sample.split)))
        if later.name not in earlier_shots or earlier_shots[later.name].split != "train":
            earlier_shots[later.name] = earlier
    return sorted((name, earlier.name) for name, earlier in earlier_shots.items())
