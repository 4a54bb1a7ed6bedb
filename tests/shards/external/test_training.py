"""Whole runs on external shards."""

from pathlib import Path

import pytest

from distill import Run, train
from shards.errors import UserError
from tests.distill.training.support import make_miniature_config, make_miniature_flags, stop_at_first_sync
from tests.shards.external.support import make_sample, write_shard
from tests.support import assert_same_weights, run_cli

pytestmark = pytest.mark.slow


def test_run_streams_from_http_and_s3_and_resumes_with_the_weights_of_a_local_run(http_proxy, s3_proxy, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert run_cli("train", *make_miniature_flags("fast", "shards"), "--out", "local") == 0
    monkeypatch.setenv("DISTILL_CACHE_LIMIT_GB", "0")
    monkeypatch.setattr("distill.data.IN_MEMORY_BYTES", 0)
    for name, source in {"http": f"{http_proxy.url}/shards", "s3": s3_proxy.source}.items():
        config = make_miniature_config("fast", source)
        stop_at_first_sync(config, name)
        run = train(config, name, quiet=True)
        assert_same_weights("local", name)
        assert run.metrics["test"]["image_auroc"] == Run(Path("local")).metrics["test"]["image_auroc"]
        assert source in Path(name, "config.yaml").read_text()

    stop_at_first_sync(make_miniature_config("fast", "shards"), "changed")
    write_shard("shards/train-001.tar", map(make_sample, range(30, 35)))
    with pytest.raises(UserError, match="data"):
        train(make_miniature_config("fast", "shards"), "changed", quiet=True)
