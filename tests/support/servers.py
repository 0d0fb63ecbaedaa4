"""Servers on loopback that the storage tests start, and a record of what they are asked."""

import hashlib
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

HOST = "127.0.0.1"
KEY, SECRET = "testing", "dummy-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(HOST, 0, verbose=False)
    server.start()
    try:
        yield f"http://{HOST}:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


@contextmanager
def seaweedfs(program, folder):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{s}.port{g}" for s in ("s3", "master", "volume", "filer") for g in ("", ".grpc")]
    ports = free_ports(len(names))
    command = [
        *(program, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
        *(f"-{flag}={HOST}" for flag in ("ip", "ip.bind", "s3.ip.bind")),
        *("-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=100"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        while process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex((HOST, ports[0])):
                    break
            time.sleep(0.2)
        assert process.poll() is None, (folder / "log").read_text()
        yield f"http://{HOST}:{ports[0]}"
    finally:
        process.kill()
        process.wait()


def s3_server(folder):
    """moto, or the SeaweedFS program that HPTIO_TEST_WEED names."""
    program = os.environ.get("HPTIO_TEST_WEED")
    return seaweedfs(program, folder) if program else moto()


class Handler(BaseHTTPRequestHandler):
    """The server's `trouble` may give, for a request, "drop", "cut", or a status and headers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, headers=(), body=b""):
        trouble = self.server.trouble(self)
        self.close_connection = trouble in ("drop", "cut")
        if trouble == "drop":
            return
        if isinstance(trouble, tuple):
            (status, headers), body = trouble, b""
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if trouble == "cut" else body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler, port=0):
        super().__init__((HOST, port), handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.requests = []
        self.trouble = lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, address):
        """A client may hang up on an answer that it does not want."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Files(Handler):
    def do_GET(self):
        server = self.server
        data = server.files.get(unquote(urlsplit(self.path).path)[1:])
        status, headers, body = server.status or (404 if data is None else 200), {}, b""
        if status == 200:
            body = data
            if server.etags:
                headers["ETag"] = f'"{hashlib.md5(data[:64] + data[-4096:]).hexdigest()}"'
            asked = re.fullmatch(r"bytes=(\d*)-(\d+)", self.headers.get("Range", ""))
            if asked and server.ranges:
                start, end = max(0, len(data) - int(asked[2])), len(data)
                if asked[1]:
                    start, end = int(asked[1]), min(int(asked[2]) + 1, end)
                end = min(end, start + server.most_bytes)
                status, body = 206 if start < end else 416, memoryview(data)[start:end]
                span = f"{start}-{end - 1}" if body else "*"
                headers["Content-Range"] = f"bytes {span}/{len(data)}"
        server.requests.append((self.path, self.headers, len(body)))
        server.before_answer(len(body))
        self.answer(status, headers, body)


class WebServer(Server):
    def __init__(self, port=0):
        self.files, self.status, self.most_bytes = {}, None, 1 << 62
        self.ranges = self.etags = True
        self.before_answer = lambda size: None
        super().__init__(_Files, port)

    def traffic(self):
        """The requests and the bytes since the last call."""
        requests, self.requests = self.requests, []
        return len(requests), sum(size for *_, size in requests)
