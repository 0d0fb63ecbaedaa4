"""S3 and its likes: conditional range requests, and multipart uploads."""

import errno
import io
import os
import posixpath
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from hptio.runtime.extras import require
from hptio.storage.prefetch import in_background
from hptio.storage.remote.bodies import copy_body
from hptio.storage.remote.store import Store, Upload

MOST_PARTS = 10_000
_FIRST_PART_BYTES = 8 << 20
_SENDING_BYTES = 64 << 20
_ATTEMPTS = 3


def part_bytes(number: int) -> int:
    """The size is not known beforehand, so parts grow: 10,000 of them hold over 7 TiB."""
    return _FIRST_PART_BYTES << (number - 1) // 1000


def _code(error: Exception) -> str | None:
    """S3's own name for a failure."""
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    return code


class S3Store(Store):
    @property
    def identity(self) -> Hashable:
        return "s3", self.fs.endpoint_url or self.fs.client_kwargs.get("endpoint_url")

    def join(self, folder: str, relative: str) -> str:
        bucket, _, prefix = folder.partition("/")
        if posixpath.normpath(posixpath.join(prefix, relative)).partition("/")[0] == "..":
            raise FileNotFoundError(
                errno.ENOENT, f"{relative!r} leads out of the bucket", self.name(folder)
            )
        return posixpath.join(bucket, super().join(prefix, relative)).removesuffix("/")

    def call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, key, _ = self.fs.split_path(path)
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def _info(self, path: str) -> Any:
        return self.fs.info(path, refresh=True)

    def _fetch(self, path: str, info: Any, start: int, out: memoryview) -> int | None:
        # s3fs tries a request again, but not the reading of its body.
        cut_short = require("aiohttp", "s3").ClientPayloadError
        for _ in range(_ATTEMPTS - 1):
            with suppress(*require("s3fs.core", "s3").S3_RETRYABLE_ERRORS, cut_short):
                return self._get(path, info, start, out)
        return self._get(path, info, start, out)

    def _get(self, path: str, info: Any, start: int, out: memoryview) -> int | None:
        which = {"IfMatch": info["ETag"]} if info["ETag"] else {}
        if self.fs.version_aware and info["VersionId"]:
            which["VersionId"] = info["VersionId"]
        try:
            response = self.call(
                "get_object", path, Range=f"bytes={start}-{start + len(out) - 1}", **which
            )
        except OSError as error:
            if _code(error) in ("PreconditionFailed", "412", "InvalidRange"):
                return None
            raise

        async def read() -> int | None:
            try:
                # Some servers ignore If-Match.
                is_same = response.get("ETag", "") == info["ETag"]
                return await copy_body(response["Body"].read, out) if is_same else None
            finally:
                response["Body"].close()

        count: int | None = require("fsspec.asyn", "s3").sync(self.fs.loop, read)
        return count

    def upload(self, path: str) -> Upload:
        return _Multipart(self, path)

    def make_folder(self, path: str) -> None:
        """There are no folders, and s3fs would create a bucket."""


class _Multipart(Upload):
    """Not s3fs's file, which sends one part at a time, and commits when it is collected."""

    def __init__(self, store: S3Store, path: str) -> None:
        self._store, self._path = store, path
        # It gives `bytes` without a copy, and botocore copies any other kind of body.
        self._buffer = io.BytesIO()
        self._created: Future[Any] | None = None
        self._sending: deque[Future[dict[str, Any]]] = deque()
        self._parts: list[dict[str, Any]] = []

    @property
    def _number(self) -> int:
        return len(self._parts) + len(self._sending) + 1

    @property
    def _part_bytes(self) -> int:
        fs = self._store.fs
        return int(fs.default_block_size) if fs.fixed_upload_size else part_bytes(self._number)

    def write(self, data: memoryview) -> None:
        while data:
            if self._buffer.tell() == self._part_bytes:
                self._send()
            room = self._part_bytes - self._buffer.tell()
            self._buffer.write(data[:room])
            data = data[room:]

    def _send(self) -> None:
        if self._number > MOST_PARTS:
            raise OSError(
                errno.EFBIG, f"an object has at most {MOST_PARTS:,} parts; use max_shard_size"
            )
        if self._created is None:
            # In the background, so that `abort` learns the id even after Ctrl-C.
            create = partial(self._store.call, "create_multipart_upload", self._path)
            self._created = in_background(create)
        self._collect(max(1, _SENDING_BYTES // self._part_bytes) - 1)
        send = partial(
            self._send_part, self._created.result(), self._number, self._buffer.getvalue()
        )
        self._sending.append(in_background(send))
        self._buffer = io.BytesIO()

    def _send_part(self, upload: Any, number: int, body: bytes) -> dict[str, Any]:
        part = {"PartNumber": number}
        response = self._store.call(
            "upload_part", self._path, UploadId=upload["UploadId"], Body=body, **part
        )
        checksum = f"Checksum{upload.get('ChecksumAlgorithm')}"
        return part | {key: response[key] for key in ("ETag", checksum) if key in response}

    def _collect(self, left: int) -> None:
        while len(self._sending) > left:
            self._parts.append(self._sending[0].result())
            self._sending.popleft()

    def park(self) -> None:
        if self._buffer.tell():
            self._send()
        self._collect(0)

    def commit(self, replace: bool) -> None:
        if self._created is None:
            finish = partial(
                self._store.call, "put_object", self._path, Body=self._buffer.getvalue()
            )
        else:
            self.park()
            finish = partial(
                self._store.call,
                "complete_multipart_upload",
                self._path,
                UploadId=self._created.result()["UploadId"],
                MultipartUpload={"Parts": self._parts},
            )
        if replace:
            finish()
        else:
            self._finish_if_absent(finish)
        self._created = None
        self._store.fs.invalidate_cache(self._path)

    def _finish_if_absent(self, finish: Callable[..., object]) -> None:
        # Some servers ignore the condition. Some keys may write but not look.
        with suppress(PermissionError):
            self._store.check_absent(self._path)
        try:
            finish(IfNoneMatch="*")
        except (OSError, require("botocore.exceptions", "s3").ParamValidationError) as error:
            if _code(error) in ("PreconditionFailed", "412", "ConditionalRequestConflict"):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
            # The server, or an old botocore, may not know the condition.
            if _code(error) not in ("NotImplemented", "501") and "IfNoneMatch" not in str(error):
                raise
            self._store.check_absent(self._path)
            finish()

    def abort(self) -> None:
        if self._created and not self._created.exception():
            wait(self._sending)  # A part that arrives after the abort may be kept, and billed.
            with suppress(FileNotFoundError):
                upload = self._created.result()["UploadId"]
                self._store.call("abort_multipart_upload", self._path, UploadId=upload)
