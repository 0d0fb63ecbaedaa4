"""Azure Blob Storage, where a file is written as blocks that one request commits.

It has no move. A copy empties its target at once and may end much later, or never.
"""

import errno
import os
from typing import Any

from hptio.runtime.lazy import require
from hptio.storage.remote.backend import Backend, Upload
from hptio.storage.remote.multipart import Multipart


class AzureBackend(Backend):
    """Reads through adlfs, and writes through Azure's own client."""

    def _connect(self) -> None:
        super()._connect()
        # adlfs keeps the slash, but caches a folder's listing without it.
        self.path = self.path.rstrip("/")

    def call(self, method: str, path: str, *data: Any, **arguments: Any) -> None:
        """Call a method of the blob's own client, from Azure's SDK."""
        from azure.core.exceptions import HttpResponseError

        fs = self.fs
        container, name, _ = fs.split_path(path)

        async def run() -> None:
            async with fs.service_client.get_blob_client(container, name) as blob:
                await getattr(blob, method)(*data, **arguments)

        try:
            require("fsspec.asyn", "s3").sync(fs.loop, run)
        except HttpResponseError as error:
            if getattr(error, "error_code", None) in ("BlobAlreadyExists", "ConditionNotMet"):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
            code = {403: errno.EACCES, 404: errno.ENOENT}.get(error.status_code, errno.EIO)
            raise OSError(code, str(error).partition("\n")[0]) from error

    def upload(self, path: str) -> Upload:
        return _AzureUpload(self, path)

    def make_folder(self, path: str) -> None:
        """Do nothing, since a folder comes with its first blob."""


class _AzureUpload(Multipart[AzureBackend]):
    """An upload whose parts are the blocks of a blob."""

    # Azure takes 50,000, but none above 4,000 MiB.
    most_parts = 9000

    def put(self, body: bytes, replace: bool) -> None:
        self.backend.call("upload_blob", self.path, body, overwrite=replace)

    def create(self) -> None:
        """Do nothing: blocks wait under the blob's own name, and do not change it."""

    def send(self, upload: None, number: int, body: bytes) -> str:
        # The ids of one blob must be equally long, and adlfs's have this length.
        self.backend.call("stage_block", self.path, block := os.urandom(16).hex(), body)
        return block

    def complete(self, upload: None, parts: list[Any], replace: bool) -> None:
        from azure.core import MatchConditions

        condition = {} if replace else {"match_condition": MatchConditions.IfMissing}
        self.backend.call("commit_block_list", self.path, parts, **condition)

    def discard(self, upload: None) -> None:
        """Do nothing: Azure has no such request, and drops uncommitted blocks after a week."""
