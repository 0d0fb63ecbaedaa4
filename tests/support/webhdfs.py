"""As much of WebHDFS as fsspec uses. RENAME answers false over a file that exists, as HDFS does."""

import itertools
import json
import posixpath
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.servers import Handler, Server


class _NameNode(Handler):
    def do_GET(self):
        url, hdfs = urlsplit(self.path), self.server
        path, query = unquote(url.path).removeprefix("/webhdfs/v1"), dict(parse_qsl(url.query))
        path = posixpath.normpath(path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.op, files = query["op"], hdfs.files
        hdfs.requests.append(self.op)
        if hdfs.refuses(self.op):
            return self.answer(503)
        if self.op in ("CREATE", "APPEND"):
            if "datanode" not in query:
                return self.answer(307, {"Location": f"{hdfs.url}{self.path}&datanode=1"})
            files[path] = (files[path] if self.op == "APPEND" else b"") + body
            hdfs.times[path] = next(hdfs.clock)
            return self.answer(200)
        if self.op == "MKDIRS":
            hdfs.folders.add(path)
            return self.reply(boolean=True)
        if self.op == "DELETE":
            return self.reply(boolean=hdfs.deletes and files.pop(path, None) is not None)
        if self.op == "RENAME":
            target = query["destination"]
            if works := path in files and target not in files:
                files[target], hdfs.times[target] = files.pop(path), hdfs.times[path]
            return self.reply(boolean=works)
        if path not in files and path not in hdfs.folders:
            problem = {"exception": "FileNotFoundException", "message": path}
            return self.reply(404, RemoteException=problem)
        if self.op == "OPEN":
            return self.answer(200, {}, files[path][int(query["offset"]) :][: int(query["length"])])
        if self.op == "GETFILESTATUS":
            return self.reply(FileStatus=self.status(path))
        inside = [each for each in (*files, *hdfs.folders) if posixpath.dirname(each) == path]
        return self.reply(FileStatuses={"FileStatus": list(map(self.status, inside))})

    do_PUT = do_POST = do_DELETE = do_GET

    def status(self, path):
        return {
            "type": "FILE" if path in self.server.files else "DIRECTORY",
            "length": len(self.server.files.get(path, b"")),
            "modificationTime": self.server.times.get(path, 0),
            "pathSuffix": posixpath.basename(path),
        }

    def reply(self, status=200, **fields):
        self.answer(status, {}, json.dumps(fields).encode())


class WebHdfs(Server):
    def __init__(self):
        self.files, self.folders, self.times, self.clock = {}, set(), {}, itertools.count(1)
        self.refuses, self.deletes = lambda operation: False, True
        super().__init__(_NameNode)
        self.root = self.url.replace("http", "webhdfs")
