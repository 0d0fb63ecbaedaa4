"""Loads from a web server that answers late, and loads and saves on an S3 server."""

import multiprocessing
import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch

import hptio
from benchmarks.method import THREADS, Trial, median_seconds, model_file, scratch_folder, table
from tests.support.servers import HOST, KEY, SECRET, seaweedfs

LATENCY, RANGES = 0.02, 8
Tensors = dict[str, torch.Tensor]


class _LateHandler(BaseHTTPRequestHandler):
    """Sends a range of a file by `sendfile`, so that the server takes little of the cores."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        time.sleep(LATENCY)
        path = self.server.folder / Path(self.path).name
        size = path.stat().st_size
        first, last = re.fullmatch(r"bytes=(\d*)-(\d+)", self.headers["Range"]).groups()
        start = int(first) if first else max(0, size - int(last))
        stop = min(size, int(last) + 1) if first else size
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", stop - start)
        self.send_header("ETag", '"1"')
        self.end_headers()
        with path.open("rb") as file:
            self.connection.sendfile(file, start, stop - start)

    def log_message(self, *arguments: object) -> None:
        pass


def _serve(listener: socket.socket, folder: Path) -> None:
    server = ThreadingHTTPServer(listener.getsockname(), _LateHandler, bind_and_activate=False)
    server.socket, server.folder = listener, folder
    server.serve_forever()


@contextmanager
def web_server(folder: Path) -> Iterator[int]:
    """Serve a folder from another process. Gives the port."""
    with socket.create_server((HOST, 0)) as listener:
        context = multiprocessing.get_context("spawn")
        (process := context.Process(target=_serve, args=(listener, folder))).start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def read_ranges(port: int, path: Path) -> np.ndarray:
    """Fetch a file of a known size straight into huge pages, with nothing parsed or checked."""
    out = np.empty(path.stat().st_size, np.uint8)

    def read(span: tuple[int, int]) -> None:
        with closing(HTTPConnection(HOST, port)) as connection:
            headers = {"Range": f"bytes={span[0]}-{span[1] - 1}"}
            connection.request("GET", f"/{path.name}", headers=headers)
            connection.getresponse().readinto(out[slice(*span)])

    with ThreadPoolExecutor(RANGES) as pool:
        list(pool.map(read, pairwise(len(out) * n // RANGES for n in range(RANGES + 1))))
    return out


def _loading(load: Callable[[], Tensors], tensors: Tensors) -> Trial:
    return Trial(load, check=lambda found: all(torch.equal(found[k], tensors[k]) for k in tensors))


def _table(title: str, trials: dict[str, Trial], tensors: Tensors) -> str:
    """The first trial is the one that the others are compared with."""
    seconds, nbytes = median_seconds(trials), sum(each.nbytes for each in tensors.values())
    first = next(iter(seconds.values()))
    rows = [
        [name, f"{1000 * took:.0f}", f"{nbytes / took / 1e9:.2f}", f"{first / took:.2f}"]
        for name, took in seconds.items()
    ]
    return table(title, ["", "ms", "GB/s", "vs the first"], rows)


def report_http(tensors: Tensors) -> str:
    with scratch_folder() as folder, web_server(folder) as port:
        raw, ours = folder / "model.safetensors", folder / "model.hpt"
        safetensors.torch.save_file(tensors, raw)
        hptio.save(tensors, ours)

        def reading(path: Path) -> Trial:
            check = partial(np.array_equal, np.fromfile(path, np.uint8))
            return Trial(partial(read_ranges, port, path), check=check)

        def loading(path: Path) -> Trial:
            url = f"http://{HOST}:{port}/{path.name}"
            return _loading(partial(hptio.load, url, framework="torch", threads=THREADS), tensors)

        trials = {
            f"{RANGES} ranged reads of the raw file": reading(raw),
            "hptio": loading(ours),
            "hptio, the safetensors file": loading(raw),
            f"{RANGES} ranged reads of the .hpt file, not decoded": reading(ours),
        }
        return _table(f"A load over HTTP, with {1000 * LATENCY:.0f} ms of latency", trials, tensors)


def _streamed(url: str, endpoint: str) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer
    from runai_model_streamer_s3.credentials.credentials import S3Credentials

    credentials = S3Credentials(KEY, SECRET, region_name="us-east-1", endpoint=endpoint)
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(url, credentials, owned=True)
        return dict(streamer.get_tensors())


@contextmanager
def s3_server(program: str) -> Iterator[dict[str, str]]:
    """Start SeaweedFS with a bucket named `models`. Gives the storage options."""
    import s3fs

    with scratch_folder() as folder, seaweedfs(program, folder) as endpoint:
        environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
            "RUNAI_STREAMER_LOG_LEVEL": "ERROR",
        }
        with mock.patch.dict(os.environ, environment):
            options = {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}
            s3fs.S3FileSystem(**options).mkdir("models")
            yield options


def report_s3(tensors: Tensors, program: str) -> Iterator[str]:
    import s3fs

    raw, ours = "s3://models/model.safetensors", "s3://models/model.hpt"
    with s3_server(program) as storage_options:
        fs = s3fs.S3FileSystem(**storage_options)
        options = {"threads": THREADS, "storage_options": storage_options}
        saves = {
            "s3fs and safetensors": lambda: fs.pipe_file(raw, safetensors.torch.save(tensors)),
            "hptio": partial(hptio.save, tensors, ours, **options),
        }
        # Few calls, since the server frees the room of a replaced object only later.
        yield _table("A save to S3", {n: Trial(s, is_slow=True) for n, s in saves.items()}, tensors)
        loads = {
            "s3fs and safetensors": lambda: safetensors.torch.load(fs.cat_file(raw)),
            "hptio": partial(hptio.load, ours, framework="torch", **options),
            "hptio, the safetensors file": partial(hptio.load, raw, framework="torch", **options),
        }
        if find_spec("runai_model_streamer_s3"):
            loads["Run:ai Model Streamer"] = partial(
                _streamed, raw, storage_options["endpoint_url"]
            )
        yield _table("A load from S3", {n: _loading(f, tensors) for n, f in loads.items()}, tensors)


def report(model: str) -> Iterator[str]:
    """Loads from a web server, and loads and saves on an S3 server.

    The servers are other processes on loopback, and share the cores. The web server waits 20 ms
    before each answer. The ranged reads know the file's size beforehand, and check nothing. The S3
    server is SeaweedFS, and its tables are left out unless `weed` is on `PATH`.
    """
    tensors = safetensors.torch.load_file(model_file(model))
    yield report_http(tensors)
    if program := shutil.which("weed"):
        yield from report_s3(tensors, program)
