"""The input checks on a dataset, so that evaluation gives the verdicts that prediction would."""

from distill.inference.input_checks import Faults
from distill.inference.metadata import ModelMetadata
from shards.dataset import ShardDataset
from shards.loader import ResizedImageDataset
from shards.parallel import prefetch


def find_split_faults(metadata: ModelMetadata, dataset: ShardDataset, split: str) -> dict[str, Faults]:
    """Return the faults of each image of `split` that has any, by record name."""
    images = ResizedImageDataset(dataset, split, metadata.geometry, metadata.value_range, memory=0)

    def find_faults(index: int) -> Faults:
        return metadata.find_input_faults(images.read_images([index])[0], images.records[index].category)

    all_faults = prefetch(find_faults, range(len(images)))
    return {record.name: faults for record, faults in zip(images.records, all_faults, strict=True) if faults}
