import cv2
import numpy as np
import pytest

from distill import load
from distill.inference.input_checks import InputReference, find_faults
from distill.inference.input_statistics import measure_input
from shards.geometry import Geometry
from shards.synthetic import DEFECT_TYPES, add_synthetic_defect, draw_washer
from tests.distill.inference.test_detector import POOLED_CALIBRATION, make_calibration, make_detector
from tests.support import read_csv, run_cli, save_image

SIDE = 96
GEOMETRY = Geometry((SIDE, SIDE))


def draw_washers(count, seed):
    rng = np.random.default_rng(seed)
    return [draw_washer(rng, SIDE)[0] for _ in range(count)]


def draw_board(seed=0):
    rng = np.random.default_rng(seed)
    image = rng.normal((40, 110, 70), 2, (SIDE, SIDE, 3)).astype(np.uint8)
    for center in [(x, y) for x in (20, 48, 76) for y in (30, 66)]:
        cv2.circle(image, center, 6, (190, 190, 195), cv2.FILLED)
    return image


def scale_brightness(image, factor):
    return cv2.convertScaleAbs(image, alpha=factor)


def fit_reference(images, geometry=GEOMETRY):
    return InputReference.fit([measure_input(image, geometry) for image in images])


def list_faults(reference, image, geometry=GEOMETRY):
    return list(find_faults([reference], measure_input(image, geometry)))


@pytest.fixture(scope="module")
def reference():
    return fit_reference(draw_washers(24, seed=0))


def test_predict_names_each_fault_and_nothing_else(trained_run, dataset_directory):
    (washer,) = draw_washers(1, seed=5)
    frames = {
        "blank": np.zeros_like(washer),
        "exposure": scale_brightness(washer, 0.6),
        "blur": cv2.GaussianBlur(washer, (0, 0), 1),
        "product": draw_board(),
    }
    for fault, frame in frames.items():
        save_image(f"line/{fault}.png", frame)
    assert run_cli("predict", trained_run.directory, "line", "--out", "checked") == 0
    rows = read_csv("checked/predictions.csv")
    assert {row["path"]: (row["verdict"], row["warnings"].split(":")[0]) for row in rows} == {
        f"line/{fault}.png": ("defect", fault) for fault in frames
    }
    predictions = load(trained_run.directory).predict_many(sorted(dataset_directory.glob("test/*/*.png")))
    assert [prediction.warnings for prediction in predictions] == [()] * 12


@pytest.mark.parametrize(
    ("change", "expected_faults"),
    [
        (lambda image: scale_brightness(image, 0.88), []),
        (lambda image: scale_brightness(image, 1.12), []),
        (lambda image: cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 75])[1], 1), []),
        (lambda image: np.roll(image, (2, 2), (0, 1)), []),
        (lambda image: scale_brightness(image, 0.3), ["exposure"]),
        (lambda image: scale_brightness(image, 1.5), ["exposure"]),
        (lambda image: cv2.blur(image, (5, 1)), ["blur"]),
        (lambda image: cv2.blur(scale_brightness(image, 0.6), (3, 3)), ["exposure", "blur"]),
        (lambda image: np.full_like(image, 255), ["blank"]),
        (lambda image: np.random.default_rng(0).integers(0, 20, image.shape, np.uint8), ["blank"]),
    ],
    ids=["88%", "112%", "JPEG", "shift", "30%", "150%", "motion", "dark and blurred", "white", "sensor noise"],
)
def test_change_gets_its_faults(reference, change, expected_faults):
    assert [list_faults(reference, change(image)) for image in draw_washers(8, seed=1)] == [expected_faults] * 8


@pytest.mark.parametrize("defect_type", DEFECT_TYPES)
def test_defect_on_a_plain_surface_is_no_fault(defect_type):
    rng = np.random.default_rng(0)
    surfaces = [rng.normal(120, 3, (SIDE, SIDE, 3)).astype(np.uint8) for _ in range(30)]
    plain_reference = fit_reference(surfaces[:20])
    defects = [add_synthetic_defect(surface, defect_type, rng, strength=1)[0] for surface in surfaces[20:]]
    assert [list_faults(plain_reference, image) for image in defects] == [[]] * 10


def test_variation_of_the_training_images_is_accepted():
    images = [scale_brightness(image, factor) for image in draw_washers(8, seed=0) for factor in (0.5, 0.75, 1)]
    assert list_faults(fit_reference(images), scale_brightness(draw_washers(1, seed=1)[0], 0.55)) == []


def test_blank_training_image_does_not_widen_the_limits(reference):
    assert fit_reference([*draw_washers(24, seed=0), np.zeros((SIDE, SIDE, 3), np.uint8)]).detail == reference.detail


def test_ignored_pixels_neither_cause_nor_hide_a_fault():
    ignored = np.zeros((SIDE, SIDE), bool)
    ignored[:30], ignored[50:70, 40:60] = True, True
    geometry, rng = GEOMETRY.with_ignored(ignored), np.random.default_rng(0)
    masked_reference = fit_reference(draw_washers(24, seed=0), geometry)
    (washer,) = draw_washers(1, seed=1)
    frames = [washer, washer * 0, scale_brightness(washer, 0.6), cv2.blur(washer, (3, 3)), draw_board()]
    for frame in frames:
        frame[ignored] = rng.integers(0, 256, (ignored.sum(), 3))
    expected_faults = [[], ["blank"], ["exposure"], ["blur"], ["product"]]
    assert [list_faults(masked_reference, frame, geometry) for frame in frames] == expected_faults


def test_fault_rejects_the_whole_image_despite_a_low_score(reference):
    detector = make_detector(geometry=GEOMETRY, calibration=make_calibration(255), input_references={"": [reference]})
    prediction = detector.predict(np.zeros((50, 50), np.uint8))
    assert (prediction.score, prediction.verdict, prediction.input_faults) == (0, "defect", ("blank",))
    assert [(box.width, box.height) for box in prediction.boxes] == [(50, 50)]


def test_pooled_model_checks_against_the_category(reference):
    references = {"nut": [reference], "bolt": [fit_reference(map(draw_board, range(4)))]}
    detector = make_detector(geometry=GEOMETRY, calibration=POOLED_CALIBRATION, input_references=references)
    assert [detector.predict(draw_board(9), category).input_faults for category in references] == [("product",), ()]
