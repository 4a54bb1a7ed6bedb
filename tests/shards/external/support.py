"""Shards written by stock WebDataset, and loopback servers that drop connections."""

import http.client
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import webdataset

from shards.external import open_external_dataset
from shards.writer import PackOptions
from tests.support import make_noise_image, make_square_mask

RGB_SHAPE = (48, 48, 3)


def make_sample(seed, shape=RGB_SHAPE, **members):
    """The key and the pixels both follow from `seed`. The default label is `cls` 0."""
    return {"__key__": f"{seed:04d}", "png": make_noise_image(seed, shape), **(members or {"cls": 0})}


def write_shard(path, samples):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for sample in samples:
            writer.write(sample)


def write_dataset(directory, suffix=".tar"):
    """Seeds 0-14 are in three training shards. Test seeds 100-102 are good, and 103-105 have masked defects."""
    for number in range(3):
        write_shard(f"{directory}/train-{number:03d}{suffix}", map(make_sample, range(5 * number, 5 * number + 5)))
    defects = [make_sample(seed, cls=1) | {"mask.png": make_square_mask()} for seed in range(103, 106)]
    write_shard(f"{directory}/test-000{suffix}", [*map(make_sample, range(100, 103)), *defects])
    return Path(directory)


def open_shards(source, **options):
    return open_external_dataset(str(source), PackOptions(**options))


def get_seed(record):
    return int(Path(record.name).name.partition(".")[0])


class RangeHandler(SimpleHTTPRequestHandler):
    """Adds ranges and ETags to the standard file server, which has neither."""

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return super().do_GET()
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        status = path.stat()
        with path.open("rb") as file:
            file.seek(int(first))
            content = file.read(int(last) + 1 - int(first) if last else -1)
        self.send_response(206 if content else 416)
        self.send_header("Content-Range", f"bytes {first}-{int(first) + len(content) - 1}/{status.st_size}")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        self.wfile.write(content)


class FaultyProxyHandler(BaseHTTPRequestHandler):
    """Forwards to `server.upstream_port`. `server.choose_fault` maps the 1-based request count to a fault or None."""

    def do_GET(self):
        with self.server.lock:
            self.server.requests.append((self.path, self.headers))
            fault = self.server.choose_fault(len(self.server.requests))
        if fault == "disconnect":
            return
        if isinstance(fault, int):
            return self.send_error(fault)
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        connection.request("GET", self.path, headers=dict(self.headers))
        response = connection.getresponse()
        content = response.read()
        connection.close()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name not in self.server.removed_headers:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "truncate" else content)

    do_PUT = do_GET


def choose_periodic_fault(request_count):
    return {1: "truncate", 3: "disconnect", 5: "truncate", 6: 503}.get(request_count % 9)


@contextmanager
def serve(handler_class, **attributes):
    class QuietHandler(handler_class):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), QuietHandler) as server:
        vars(server).update(attributes, url=f"http://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def serve_proxy(upstream_port):
    return serve(
        FaultyProxyHandler,
        upstream_port=upstream_port,
        choose_fault=choose_periodic_fault,
        removed_headers=(),
        requests=[],
        lock=threading.Lock(),
    )
