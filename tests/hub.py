"""A stand-in for the Hugging Face hub, on this machine."""

import json
import threading
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse


@dataclass
class Hub:
    """Every repository has the same commits, each a folder in `root`."""

    root: Path
    refs: dict[str, str]  # from each branch or tag to its commit
    faults: dict[str, str] = field(default_factory=dict)  # by file: "busy", "gated" or "cut"


def _handler(hub):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            words = unquote(urlparse(self.path).path).strip("/").split("/")
            at = next(
                (i for i, x in enumerate(words) if x in ("resolve", "revision", "tree")), None
            )
            kind, revision, *name = words[at:] if at else ("revision", "main")
            commit, name = hub.refs.get(revision, revision), "/".join(name)
            folder, fault = hub.root / commit, hub.faults.get(name)
            files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
            content, status, code = b"", 200, None
            if fault in ("busy", "gated"):
                status, code = (503, None) if fault == "busy" else (401, "GatedRepo")
            elif not files or (kind == "resolve" and name not in files):
                status, code = 404, "EntryNotFound" if files else "RevisionNotFound"
            elif kind == "resolve":
                content = files[name].read_bytes()
            else:
                tree = [
                    {"type": "file", "path": x, "rfilename": x, "size": p.stat().st_size}
                    | {"oid": str(zlib.crc32(p.read_bytes()))}
                    for x, p in files.items()
                ]
                described = {"id": "/".join(words[2:4]), "sha": commit, "siblings": tree}
                content = json.dumps(tree if kind == "tree" else described).encode()
            self.send_response(status)
            if code:
                self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{zlib.crc32(content)}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" and fault != "cut" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    return Handler


@contextmanager
def serving(hub, monkeypatch):
    """Points this process's client at `hub`, with an empty cache and no pause between tries."""
    from huggingface_hub import constants, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), _handler(hub)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.root.with_name("cache")))
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            yield hub
        finally:
            server.shutdown()
