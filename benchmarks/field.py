"""anomalib on the suite, with the good images that our default model gets, and with our metric code."""

import json
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.common import PEER_PRECISIONS, ask_peer, link_all, open_benchmark_directory
from benchmarks.suite import SOURCES, SUITE, Row, average_rows, get_miss_rate, print_row
from distill import make_config
from distill.data import open_data
from distill.device import choose_precision
from distill.evaluation.accumulator import GroundTruth, SplitAccumulator
from shards.geometry import Geometry

PEERS = {
    "patchcore-small": ("patchcore", "resnet18"),
    "patchcore": ("patchcore", "wide_resnet50_2"),
    "dinomaly-small": ("dinomaly", "vit_small_patch14_reg4_dinov2"),
    "dinomaly": ("dinomaly", "vit_base_patch14_reg4_dinov2"),
}


def measure_peer(peer: str, source: Path, minutes: float, directory: Path) -> Row:
    dataset = open_data(make_config({"data.source": str(source)}))
    root, records = source if source.is_dir() else source.parent, dataset.get_split("test")
    good_records = [record for record in dataset.records if record.is_good and record.split != "test"]
    link_all((root / record.name for record in good_records), directory / "train")
    (directory / "files.json").write_text(json.dumps([str(root / record.name) for record in records]))
    costs = ask_peer("fit", directory, *PEERS[peer], minutes, PEER_PRECISIONS[choose_precision("auto")])

    outputs, accumulator = np.load(directory / "scores.npz"), SplitAccumulator(torch.device("cpu"))
    for record, score, anomaly_map in zip(records, outputs["scores"], outputs["maps"], strict=True):
        truth = GroundTruth.from_mask(record, dataset.read_mask(record), Geometry(anomaly_map.shape))
        accumulator.add_image(torch.tensor(score), torch.from_numpy(anomaly_map), truth)
    results = accumulator.get_results()
    metrics = results.compute_objective()
    miss_rate = get_miss_rate(*results.get_scores())
    return {"image_auroc": metrics["image_auroc"], "aupro": metrics["aupro"], "misses_at_5%": miss_rate, **costs}


@click.command(help=__doc__)
@click.argument("peer", type=click.Choice(list(PEERS)))
@click.argument("names", nargs=-1, type=click.Choice(list(SOURCES)))
@click.option("--minutes", default=15.0, help="For Dinomaly's steps, or PatchCore's selection of patches, on each set.")
def main(peer: str, names: tuple[str, ...], minutes: float) -> None:
    rows = []
    for name in names or SUITE:
        with open_benchmark_directory() as directory:
            rows.append(measure_peer(peer, SOURCES[name], minutes, directory))
        print_row(f"{peer}, {name}:", rows[-1])
    print_row("mean:", average_rows(rows))


if __name__ == "__main__":
    main()
