"""As much of the Hugging Face hub's protocol as its client uses, served from local folders."""

import hashlib
import json
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.downloaded = {}, []
        self.requests = []
        self.fault = lambda request: None
        """For a request like "GET /api/...", it may give a status to fail with, or seconds (a float) to stall."""

    def fail_once(self, status):
        """Fail each request the first time that it is made."""
        self.requests.clear()
        self.fault = lambda request: status if self.requests.count(request) == 1 else None

    def publish(self, repository, revision, files):
        self.repositories.setdefault(repository, {})[revision] = commit_of(files | {"": revision}), files

    def find(self, repository, revision):
        for name, (commit, files) in self.repositories.get(repository, {}).items():
            if (revision or "main") in (name, commit):
                return name, commit, files
        raise KeyError("RevisionNotFound" if repository in self.repositories else "RepoNotFound")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := f"{self.command} {unquote(self.path)}")
        if isinstance(fault := self.server.fault(request), float):
            return time.sleep(fault)
        if fault:
            return self.send_error(fault)
        try:
            status, (body, headers) = 200, self.answer(unquote(urlparse(self.path).path))
        except KeyError as error:
            status, body, headers = 404, b"", {"X-Error-Code": error.args[0]}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            status, body = 206, body[int(wanted[1]) : int(wanted[2] or len(body)) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def answer(self, path):
        if asked := re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            revision, commit, files = self.server.find(asked[1], asked[2])
            if asked[3] not in files:
                raise KeyError("EntryNotFound")
            if self.command == "GET" and "Range" not in self.headers:
                self.server.downloaded.append((revision, asked[3]))
            return files[asked[3]], {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[asked[3]]).hexdigest()}
        asked = re.fullmatch(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(/.+)?)?)?/?", path)
        if not asked or asked[4]:
            raise KeyError("EntryNotFound")
        if asked[2] == "refs":
            if asked[1] not in self.server.repositories:
                raise KeyError("RepoNotFound")
            revisions = self.server.repositories[asked[1]].items()
            refs = [{"name": name, "ref": name, "targetCommit": commit} for name, (commit, _) in revisions]
            return {"branches": refs[::2], "tags": refs[1::2], "converts": []}, {}
        _, commit, files = self.server.find(asked[1], asked[3])
        if asked[2] in ("tree", "paths-info"):
            return [
                {"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()
            ], {}
        large = {
            name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 1}
            for name, data in files.items()
        }
        siblings = [{"rfilename": name, "size": lfs["size"], "lfs": lfs} for name, lfs in large.items()]
        return {"id": asked[1], "sha": commit, "siblings": siblings}, {}
