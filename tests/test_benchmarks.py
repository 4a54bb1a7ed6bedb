"""A rehearsal of the GPU benchmark on any device. No assertion depends on a timing."""

import sys

import pytest

from tests.support import ROOT, run_process


@pytest.mark.extended
def test_the_gpu_benchmark_runs_without_pretrained_weights(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("PEER_PYTHON", raising=False)
    output = run_process(sys.executable, "-m", "benchmarks.gpu", "--rehearse", "mst", cwd=ROOT)
    model, batch_size, _, *rates = output.splitlines()[-1].split()[:6]
    assert (model, batch_size) == ("mst", "2") and all(float(rate) > 0 for rate in rates)
