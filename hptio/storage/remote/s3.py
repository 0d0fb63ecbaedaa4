"""S3 and compatible servers: range requests that check the version, and multipart uploads."""

import errno
import os
import posixpath
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

from hptio.runtime.lazy import require
from hptio.storage.remote.backend import Backend, Upload
from hptio.storage.remote.multipart import Multipart
from hptio.storage.retries import retried

_ATTEMPTS = 3
_PIECE_BYTES = 1 << 20
# Cloudflare R2 takes only parts of equal size, and says so after the last one.
_EQUAL_PARTS_HOST = ".r2.cloudflarestorage.com"


def _error_code(error: Exception) -> str | None:
    """S3's own name for a failure."""
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    return code


async def _copy_body(body: Any, out: memoryview) -> int:
    """Copy a stream into `out`, and count its bytes. One that is too long is given up."""
    count = 0
    while piece := await body.read(_PIECE_BYTES):
        start, count = count, count + len(piece)
        if count > len(out):
            break
        out[start:count] = piece
    return count


class S3Backend(Backend):
    """Sends S3's own requests through s3fs. A path starts with its bucket."""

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
        """Send one of S3's requests about an object, by botocore's name for it."""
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
        version = self.fs.version_aware and info["VersionId"]
        which = {"VersionId": version} if version else {}
        try:
            response = self.call(
                "get_object", path, Range=f"bytes={start}-{start + len(out) - 1}", **which
            )
        except OSError as error:
            if _error_code(error) == "InvalidRange":
                return None
            raise

        async def read() -> int | None:
            try:
                # Not by If-Match, which some servers ignore and others refuse.
                is_same = response.get("ETag", "") == info["ETag"]
                return await _copy_body(response["Body"], out) if is_same else None
            finally:
                response["Body"].close()

        count: int | None = require("fsspec.asyn", "s3").sync(self.fs.loop, read)
        return count

    def upload(self, path: str) -> Upload:
        if "?versionId=" in path:  # s3fs would cut the key there.
            raise OSError(errno.EINVAL, "a name cannot hold ?versionId=, which names a version")
        return _S3Upload(self, path)

    def make_folder(self, path: str) -> None:
        """Do nothing: S3 has no folders, and s3fs would create a bucket."""


class _S3Upload(Multipart[S3Backend]):
    """One of S3's multipart uploads."""

    most_parts = 10_000

    def _call(self, method: str, **arguments: Any) -> Any:
        return self.backend.call(method, self.path, **arguments)

    @cached_property
    def _has_equal_parts(self) -> bool:
        fs = self.backend.fs
        # The client knows the endpoint even if the environment or a profile has named it.
        host = urlsplit(fs.s3.meta.endpoint_url).hostname or ""
        return bool(fs.fixed_upload_size) or host.endswith(_EQUAL_PARTS_HOST)

    def part_bytes(self, number: int) -> int:
        if self._has_equal_parts:
            return int(self.backend.fs.default_block_size)
        return super().part_bytes(number)

    def create(self) -> Any:
        return self._call("create_multipart_upload")

    def send(self, upload: Any, number: int, body: bytes) -> dict[str, Any]:
        part = {"PartNumber": number}
        response = self._call("upload_part", UploadId=upload["UploadId"], Body=body, **part)
        checksum = f"Checksum{upload.get('ChecksumAlgorithm')}"
        return part | {key: response[key] for key in ("ETag", checksum) if key in response}

    def put(self, body: bytes, replace: bool) -> None:
        self._finish(partial(self._call, "put_object", Body=body), replace)

    def complete(self, upload: Any, parts: list[Any], replace: bool) -> None:
        listed = {"UploadId": upload["UploadId"], "MultipartUpload": {"Parts": parts}}
        try:
            self._finish(partial(self._call, "complete_multipart_upload", **listed), replace)
        except OSError as error:
            if _error_code(error) != "InvalidPart" or self.part_bytes(1) == self.part_bytes(
                len(parts)
            ):
                raise
            remedy = "If it wants parts of equal size, give the storage option fixed_upload_size"
            raise OSError(errno.EIO, f"the server refuses the parts: {error}. {remedy}") from None

    def _finish(self, finish: Callable[..., object], replace: bool) -> None:
        """Send the request that makes the object appear. Without `replace`, it must be absent."""
        if replace:
            finish()
            return
        try:
            # A conflict says only that another request was under way, which may be a removal.
            retried(
                partial(finish, IfNoneMatch="*"),
                lambda error: 0 if _error_code(error) == "ConditionalRequestConflict" else None,
            )
        except (OSError, require("botocore.exceptions", "s3").ParamValidationError) as error:
            if _error_code(error) in ("PreconditionFailed", "412"):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
            # The server, or an old botocore, may not know the condition.
            if _error_code(error) not in ("NotImplemented", "501") and "IfNoneMatch" not in str(
                error
            ):
                raise
            self.backend.check_absent(self.path)
            finish()

    def discard(self, upload: Any) -> None:
        with suppress(FileNotFoundError):
            self._call("abort_multipart_upload", UploadId=upload["UploadId"])
