"""A stand-in for the Hugging Face Hub, on this machine, which the real libraries talk to."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub

_API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


def _sha(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests += 1
        if self.server.outage == "hangs":
            return self.server.is_gone.wait()
        if self.server.outage:
            return self._send(self.server.outage, b"", {})
        address = urlsplit(self.path)
        route = _API.fullmatch(address.path) or _FILE.fullmatch(address.path)
        revisions = self.server.repositories.get(route[1]) if route else None
        if revisions is None:
            return self._missing("RepoNotFound")
        repository, action, revision, path = (unquote(part or "") for part in route.groups())
        commits = {_sha(repr(files).encode()): files for files in revisions.values()}
        files = (revisions | commits).get(revision or "main")
        if files is None:
            return self._missing("RevisionNotFound")
        commit = _sha(repr(files).encode())
        if action == "resolve":
            if path not in files:
                return self._missing("EntryNotFound", {"X-Repo-Commit": commit})
            self.server.fetched.add(path)
            return self._file(files[path], commit)
        if action in ("", "revision"):
            return self._json({"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        entries = {name: {"type": "file", "size": len(data), "oid": _sha(data)} for name, data in files.items()}
        entries |= {name.rpartition("/")[0]: {"type": "directory", "oid": commit} for name in files if "/" in name}
        if action == "paths-info":
            names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        elif path and entries.get(path, {}).get("type") != "directory":
            return self._missing("EntryNotFound")
        else:
            is_deep = "recursive=true" in address.query.lower()
            names = [name for name in entries if name.startswith(f"{path}/" if path else "")]
            names = [name for name in names if is_deep or name.rpartition("/")[0] == path]
        return self._json([{"path": name, **entries[name]} for name in names if name in entries])

    do_HEAD = do_POST = do_GET

    def _file(self, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_sha(content)}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self._send(206, content[int(span[1]) : int(span[2] or len(content)) + 1], headers)
        return self._send(200, content, headers)

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _missing(self, code, headers=None):
        self._send(404, b"", {"X-Error-Code": code, **(headers or {})})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def hub_with(repositories):
    """The repositories map a name to its revisions, and a revision to its files' contents.

    Set the server's `outage` to an HTTP status that then answers every request, or to "hangs".
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.fetched = repositories, set()
        server.outage, server.requests, server.is_gone = None, 0, threading.Event()
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_gone.set()
            server.shutdown()


@contextmanager
def as_the_only_hub(repositories, monkeypatch, tmp_path):
    """Point the libraries at `hub_with(repositories)`. They read their variables only once, on import."""
    resolve = socket.getaddrinfo

    def only_here(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_here)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps the address that it was made with.
    with hub_with(repositories) as server:
        address = server.address
        for_hub = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for_datasets = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_DATASETS_CACHE": tmp_path / "datasets"}
        for_datasets |= {"DOWNLOADED_DATASETS_PATH": tmp_path / "downloads"}
        for_datasets |= {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}  # Other hosts serve these.
        for module, values in ((huggingface_hub.constants, for_hub), (datasets.config, for_datasets)):
            for name, value in values.items():
                monkeypatch.setattr(module, name, value)
        yield server
