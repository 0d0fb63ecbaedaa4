"""As much of Azure Blob Storage and of Google Cloud Storage as their real clients need."""

import base64
import json
import re
import zlib
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.servers import Handler, Server

_DATE = "Wed, 21 Oct 2015 07:28:00 GMT"


class _Objects(Handler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.query))
        self.answer(*self.respond(url.path, self.server.files))

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def listed(self):
        """The names of the objects and of the folders that the query asks for."""
        prefix = self.query.get("prefix", "")
        names = sorted(name for name in self.server.files if name.startswith(prefix))
        deep = [name for name in names if "delimiter" in self.query and "/" in name[len(prefix) :]]
        folders = {name[: name.index("/", len(prefix)) + 1] for name in deep}
        return [name for name in names if name not in deep], sorted(folders)

    def content(self, data, header, headers):
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get(header, ""))):
            return 200, headers, data
        start, part = int(asked[1]), data[int(asked[1]) : int(asked[2]) + 1]
        span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206, {**headers, "Content-Range": span}, part


class _Azure(_Objects):
    def respond(self, path, files):
        name, kind = unquote(path).removeprefix("/account/box/"), self.query.get("comp")
        stamp = {"Last-Modified": _DATE, "ETag": f'"{zlib.crc32(files.get(name, b""))}"'}
        if kind == "list":
            names, folders = self.listed()
            fields = "<Content-Length>{}</Content-Length><BlobType>BlockBlob</BlobType>"
            size = f"<Properties>{fields}</Properties>".format
            entries = [f"<Blob><Name>{n}</Name>{size(len(files[n]))}</Blob>" for n in names]
            entries += [f"<BlobPrefix><Name>{n}</Name></BlobPrefix>" for n in folders]
            blobs = f"<Blobs>{''.join(entries)}</Blobs>"
            text = f'<EnumerationResults ContainerName="box">{blobs}</EnumerationResults>'
            return 200, {"Content-Type": "application/xml"}, text.encode()
        if "restype" in self.query:
            return 200, stamp
        if "x-ms-copy-source" in self.headers:  # It may take any time, and here it never ends.
            files[name] = b""
            return 202, {**stamp, "x-ms-copy-status": "pending"}
        if kind == "block":
            self.server.waiting[name, self.query["blockid"]] = self.body
            return 201, stamp
        if self.command == "PUT":
            if self.headers["If-None-Match"] == "*" and name in files:
                return 409, {"x-ms-error-code": "BlobAlreadyExists"}
            ids = re.findall("<Latest>(.*?)</Latest>", self.body.decode()) if kind else ()
            files[name] = b"".join(self.server.waiting[name, each] for each in ids) or self.body
            return 201, stamp
        if name not in files:
            return 404, {"x-ms-error-code": "BlobNotFound"}
        if self.command == "DELETE":
            del files[name]
            return (202,)
        return self.content(files[name], "x-ms-range", {**stamp, "x-ms-blob-type": "BlockBlob"})


class Azure(Server):
    def __init__(self):
        self.files, self.waiting = {}, {}
        super().__init__(_Azure)
        key = base64.b64encode(b"dummy").decode()
        text = f"AccountName=account;AccountKey={key};BlobEndpoint={self.url}/account;"
        self.root, self.options = "az://box", {"connection_string": text, "account_key": key}


class _Gcs(_Objects):
    def described(self, name):
        data = self.server.files[name]
        return {"name": name, "size": str(len(data)), "generation": str(zlib.crc32(data))}

    def found(self, fields):
        return 200, {"Content-Type": "application/json"}, json.dumps(fields).encode()

    def respond(self, path, files):
        name, _, target = (unquote(p) for p in path.partition("/o/")[2].partition("/moveTo/o/"))
        if self.query.get("uploadType") == "resumable":
            self.server.waiting.append(self.query.get("name") or json.loads(self.body)["name"])
            return 200, {"Location": f"{self.server.url}/sent?n={len(self.server.waiting) - 1}"}
        if path == "/sent":
            files[name := self.server.waiting[int(self.query["n"])]] = self.body
            return self.found(self.described(name))
        if not name:
            names, folders = self.listed()
            items = [*map(self.described, names)]
            return self.found({"kind": "storage#objects", "items": items, "prefixes": folders})
        if name not in files:
            return (404,)
        if self.command == "DELETE":
            del files[name]
            return (204,)
        if target:
            files[target] = files.pop(name)
        elif self.query.get("alt") == "media":
            return self.content(files[name], "Range", {})
        return self.found(self.described(target or name))


class Gcs(Server):
    def __init__(self):
        self.files, self.waiting = {}, []
        super().__init__(_Gcs)
        # With any other token, gcsfs looks for Google's metadata server.
        self.root, self.options = "gs://box", {"endpoint_url": self.url, "token": "anon"}
