"""As much of the Hugging Face Hub as its client needs to list and download."""

import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

from tests.support.servers import Handler, Server

_API = re.compile(r"/api/(?:models/)?(.+?)(?:/(revision|tree)/([^/]+)(?:/.*)?)?")
_FILE = re.compile(r"/(.+?)/(resolve)/([^/]+)/(.+)")


class _Hub(Handler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, unquote(path), self.headers))
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match[1] not in hub.refs:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        revision = unquote(match[3] or "main")
        commit = hub.refs[match[1]].get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if match[2] == "resolve":
            headers = {"X-Repo-Commit": commit}
            if (data := files.get(unquote(match[4]))) is None:
                return self.answer(404, {**headers, "X-Error-Code": "EntryNotFound"})
            headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
            if asked := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
                headers["Content-Range"] = f"bytes {asked[1]}-{len(data) - 1}/{len(data)}"
                return self.answer(206, headers, data[int(asked[1]) :])
            return self.answer(200, headers, data)
        if match[2] == "tree":
            found = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
        else:
            siblings = [{"rfilename": name} for name in files][:1001]
            found = {"id": match[1], "sha": commit, "siblings": siblings}
        return self.answer(200, {}, json.dumps(found).encode())

    do_HEAD = do_GET


class Hub(Server):
    def __init__(self):
        self.refs, self.commits = {}, {}
        super().__init__(_Hub)

    def push(self, files, repo="org/name", ref="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.refs.setdefault(repo, {})[ref] = files, commit
        return commit

    def downloads(self):
        paths = (path for method, path, _ in self.requests if method == "GET")
        return sorted(match[4] for match in map(_FILE.fullmatch, paths) if match)
