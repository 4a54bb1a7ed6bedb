import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from distill import UserError, load
from distill.inference.metadata import FORMAT, METADATA_KEY
from distill.inference.serialization import SavedModel, read_tensors, write_tensors
from tests.permissions import drop_root_privileges

PATH = Path("weights.safetensors")
HEADER = '{"threshold": 3.5}'
TENSORS = {
    "transposed": torch.arange(12.0).view(3, 4).T,
    "bfloat16": torch.ones(3, dtype=torch.bfloat16),
    "scalar": torch.tensor(7),
    "boolean": torch.tensor([True, False]),
    "empty": torch.zeros(0, 8),
}


def test_tensors_round_trip_with_the_default_file_mode():
    write_tensors(PATH, TENSORS, HEADER)
    tensors, metadata = read_tensors(PATH)
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)
    assert metadata[METADATA_KEY] == HEADER and list(Path().iterdir()) == [PATH]
    Path("other").touch()
    assert PATH.stat().st_mode == Path("other").stat().st_mode


def test_no_bit_flip_changes_the_content_undetected():
    write_tensors(PATH, TENSORS, HEADER)
    content = PATH.read_bytes()
    for index in range(len(content)):
        PATH.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        try:
            tensors, metadata = read_tensors(PATH)
        except UserError as error:
            assert str(error).startswith(f"{PATH}: damaged")
        else:  # the flip was in the name of the checksum
            torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)
            assert metadata[METADATA_KEY] == HEADER


@pytest.mark.parametrize("byte_count", [0, 4, 100, -1])
def test_truncated_file_is_damaged(byte_count):
    write_tensors(PATH, TENSORS, HEADER)
    PATH.write_bytes(PATH.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=f"{PATH}: damaged"):
        read_tensors(PATH)


def test_unreadable_file_is_not_reported_as_damaged():
    write_tensors(PATH, TENSORS, HEADER)
    PATH.chmod(0)
    with drop_root_privileges(), pytest.raises(PermissionError, match=PATH.name):
        read_tensors(PATH)


@pytest.mark.slow
def test_write_removes_the_temporary_files_of_a_killed_write():
    code = """
import pathlib, resource, signal, torch
from distill.inference.serialization import write_tensors
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_tensors(pathlib.Path("weights.safetensors"), {"weight": torch.ones(1000)}, "")
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGXFSZ
    assert list(Path().iterdir())
    write_tensors(PATH, TENSORS, HEADER)
    assert list(Path().iterdir()) == [PATH]


def test_format_1_model_loads_and_is_saved_in_the_current_format(trained_run, dataset_directory):
    tensors, header = read_tensors(trained_run.model_file)
    metadata = json.loads(header[METADATA_KEY])
    format_1_metadata = {key: metadata[key] for key in ("geometry", "white_level", "calibration", "config")}
    save_file(tensors, PATH, {METADATA_KEY: json.dumps(format_1_metadata | {"format": 1})})
    image = dataset_directory / "test/stain/000.png"
    assert load(PATH).predict(image).score == load(trained_run.directory).predict(image).score
    model_id = load(PATH).model_id
    SavedModel.load(PATH).save(PATH)
    assert load(PATH).metadata.format == FORMAT
    assert load(PATH).model_id == model_id == metadata["model_id"] != ""
