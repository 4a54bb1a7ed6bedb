"""Run by a release: writes a pack, runs, checkpoints and an export to the working directory, and their scores."""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import distill
from distill.cli import cli


def run_cli(*arguments):
    cli.main(arguments, standalone_mode=False)


def write_artifacts(source, settings, archs, stopped_runs):
    shutil.copytree(source / "train/good", "photos/good")
    shutil.copytree(source / "test/stain", "photos/bad")
    run_cli("pack", str(source), "pack")
    for arch in archs:
        config = distill.make_config(settings | {"arch": arch, "data.source": "pack", "train.steps": 1})
        distill.train(config, arch, quiet=True)
    run_cli("export", "rd")
    run_cli("predict", "rd", "photos/bad", "--out", "predictions", "--overlays", "--boxes")
    run_cli("inspect", "pack", "--out", "inspection")

    os.environ["DISTILL_STOP_FILE"] = "stop"
    for name, run_settings in stopped_runs.items():
        config = distill.make_config(settings | run_settings | {"data.source": "photos"})
        distill.train(config, name, quiet=True)
        Path("stop").touch()
        with suppress(distill.UserError):
            distill.train(config, f"stopped-{name}", quiet=True)
        Path("stop").unlink()

    images = sorted(source.glob("test/*/000.png"))
    scores = {}
    for model in (*archs, *stopped_runs, "rd/model.onnx"):
        predictions = distill.load(model).predict_many(images)
        scores[model] = {str(image): [result.score, result.verdict] for image, result in zip(images, predictions)}
    Path("scores.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    write_artifacts(Path(sys.argv[1]), *json.loads(sys.argv[2]))
