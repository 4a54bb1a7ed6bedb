import base64
import io
import shutil
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from distill import train
from distill.inference.scorer import Scorer
from distill.inference.serialization import SavedModel
from distill.inference.threshold import ExcludedImage
from distill.reports import run_gallery
from shards.images import decode_image
from shards.sources.manifest import read_manifest
from tests.browser import download_corrections, get_card, list_card_names, open_page
from tests.support import make_test_config, read_csv, run_cli

MARKUP = '<img src=x onerror=alert(1)>, "ü" <!--<script>'
OUTCOMES = {
    (True, "good"): "passed",
    (True, "defect"): "false alarm",
    (False, "good"): "missed",
    (False, "defect"): "caught",
}


def decode_layer(locator):
    return np.asarray(
        Image.open(io.BytesIO(base64.b64decode(locator.get_attribute("src").split(",")[1]))).convert("RGBA")
    )


def test_report_filters_sorts_and_downloads_corrections(trained_run, dataset_directory):
    rows = read_csv(trained_run.directory / "predictions.csv")
    with open_page(trained_run.directory / "report.html") as page:
        page.set_viewport_size({"width": 1280, "height": 720})
        assert page.locator(".scroll").evaluate_all("boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")
        written_on = date.fromtimestamp((trained_run.directory / "report.html").stat().st_mtime)
        assert page.title() == f"washer: test report, {written_on}"

        page.select_option("#sort", "highest score")
        assert list_card_names(page) == [row["path"] for row in sorted(rows, key=lambda row: -float(row["score"]))]
        outcomes = {row["path"]: OUTCOMES[row["label"] == "good", row["verdict"]] for row in rows}
        assert "caught" in outcomes.values()
        for outcome in set(outcomes.values()):
            page.click(f"#outcomes [value='{outcome}']")
            assert set(list_card_names(page)) == {name for name in outcomes if outcomes[name] == outcome}
        page.click("#outcomes [value=all]")
        page.select_option("#filter-label", "stain")
        assert set(list_card_names(page)) == {row["path"] for row in rows if row["label"] == "stain"}

        card = page.locator("#cards .card").first
        mask = decode_image(
            dataset_directory / "ground_truth/stain" / f"{Path(list_card_names(page)[0]).stem}_mask.png"
        )
        red = decode_layer(card.locator(".heat-map")).astype(int) @ [1, -1, -1, 0]
        peak = np.argwhere(red == red.max()).mean(0) / red.shape
        assert peak == pytest.approx(np.argwhere(mask).mean(0) / mask.shape, abs=0.1)
        assert card.locator(".heat-map").is_visible() and card.locator("svg path").is_visible()
        page.uncheck("#show-heat-map")
        assert not card.locator(".heat-map").is_visible() and card.locator(".thumbnail").is_visible()

        page.select_option("#filter-label", "all")
        page.select_option("#filter-split", "val")
        assert len(list_card_names(page)) == trained_run.metrics["val"]["good"]
        page.select_option("#filter-split", "test")
        rejected, passed = (next(row["path"] for row in rows if row["verdict"] == each) for each in ("defect", "good"))
        assert not page.is_visible("#test-warning")
        get_card(page, rejected).locator("input").check()
        get_card(page, passed).locator(".layers").click()
        page.keyboard.press("m")
        page.reload()
        assert page.is_visible("#test-warning")
        samples = read_manifest(download_corrections(page)).samples
    expected = {dataset_directory / rejected: "good", dataset_directory / passed: "bad"}
    assert {sample.image: sample.label for sample in samples} == expected


def test_report_keeps_names_as_text_and_scores_each_image_once(dataset_directory, monkeypatch):
    source = Path("gaskets")
    shutil.copytree(dataset_directory / "train/good", source / "good")
    (source / "bad" / "=1+1").mkdir(parents=True)
    name = f"bad/=1+1/{MARKUP}.png"
    shutil.copy(dataset_directory / "test/stain/000.png", source / name)
    monkeypatch.setattr(Scorer, "score", None)  # evaluation calls `score_on_device`
    run = train(make_test_config("rd", source), quiet=True)
    assert "'=1+1" in [row["label"] for row in read_csv(run.directory / "predictions.csv")]
    with open_page(run.directory / "report.html") as page:
        assert page.title().startswith("gaskets: ")
        assert MARKUP in page.inner_text("body") and page.locator("img[src=x]").count() == 0
        for key, false_alarms, misses in [("Home", "6 of 6", "0 of 1"), ("End", "0 of 6", "1 of 1")]:
            page.press("#slider", key)
            assert false_alarms in page.inner_text("#false-alarms") and misses in page.inner_text("#misses")
        page.fill("#search", "ONERROR")
        assert list_card_names(page) == [name]
        page.check("#cards input")
        (row,) = download_corrections(page).read_text("utf-8-sig").splitlines()[1:]
    assert row.startswith('"{}",'.format(str(source.absolute() / name).replace('"', '""')))


@pytest.mark.slow
def test_eval_shows_suspected_training_images_and_lists_images_past_the_preview_limit(
    trained_run, dataset_directory, monkeypatch
):
    shutil.copytree(trained_run.directory, "run")
    validation_names = {row["path"] for row in read_csv("run/validation-scores.csv")}
    name = min({f"train/good/{path.name}" for path in dataset_directory.glob("train/good/*")} - validation_names)
    saved = SavedModel.load(Path("run/model.safetensors"))
    excluded = [ExcludedImage(name=name, score=99, reason="outlier")]
    calibration = saved.metadata.calibration.model_copy(update={"excluded": excluded})
    replace(saved, metadata=saved.metadata.model_copy(update={"calibration": calibration})).save(
        Path("run/model.safetensors")
    )
    monkeypatch.setattr(run_gallery, "MAX_PREVIEW_COUNT", 5)
    assert run_cli("pack", dataset_directory, "pack") == 0
    assert run_cli("eval", "run", "--data", "pack", "--out", "out") == 0
    with open_page("out/report.html") as page:
        assert list_card_names(page, "#suspected-cards") == [name]
        thumbnail = decode_layer(page.locator("#suspected-cards .thumbnail"))[..., :3]
        assert np.abs(thumbnail - decode_image(dataset_directory / name).astype(int)).mean() < 5
        assert page.is_visible("#suspected-cards .heat-map")
        assert "Did not set the threshold: far above" in page.inner_text("#suspected-cards")
        assert len(list_card_names(page)) == 12 and page.locator("#cards .thumbnail").count() == 4
        assert page.is_visible("#preview-limit")
        assert page.locator("#cards input").count() == 0 and "exists only in shards" in page.inner_text("#cards")
