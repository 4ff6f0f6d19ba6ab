"""A stand-in for the Hugging Face Hub on loopback.

    with running_hub(tmp_path / "cache") as hub:
        commit = hub.commit("acme/tiny", folder_or_mapping_of_bytes)

Add routes, such as those for uploads, with `hub.route(methods, pattern, handler)` or in a subclass.
"""

import hashlib
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from tests.support.http_server import LoopbackServer, Reply, serve_bytes

REPO = r"([^/]+/[^/]+)"
_LFS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


@dataclass
class Repo:
    #: Each commit's files, and each branch's or tag's commit.
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    #: With a token set, a gated repository shows its listing to all, and a private one shows nothing.
    token: str | None = None
    gated: bool = False


def hub_error(status, code):
    return Reply.json({"error": code}, status, {"X-Error-Code": code})


class HubServer(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.repos = {}
        self.route("GET", rf"/api/models/{REPO}(?:/revision/(.+))?", self._info)
        self.route("GET", rf"/api/models/{REPO}/tree/([^/]+)/?(.*)", self._tree)
        self.route("GET HEAD", rf"/{REPO}/resolve/([^/]+)/(.+)", self._resolve)

    def commit(self, repo_id, files, branch="main"):
        """Make `files`, a folder or a mapping from paths to bytes, the whole of a new commit."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        repo = self.repos.setdefault(repo_id, Repo())
        sha = hashlib.sha1(f"{repo_id} {len(repo.commits)}".encode()).hexdigest()
        repo.commits[sha], repo.refs[branch] = dict(files), sha
        return sha

    def downloads(self):
        """The names of the files that were fetched whole."""
        whole = (r for r in self.requests if r.method == "GET" and "Range" not in r.headers)
        return {request.path.split("/", 5)[5] for request in whole if "/resolve/" in request.path}

    def find(self, request, repo_id, revision, *, contents=False):
        """The commit that a request means, or the `Reply` that refuses it."""
        repo = self.repos.get(repo_id)
        allowed = repo and (not repo.token or request.headers.get("Authorization") == f"Bearer {repo.token}")
        if not repo or not (allowed or repo.gated):
            return hub_error(401, "RepoNotFound")
        if not allowed and contents:
            return hub_error(401, "GatedRepo")
        sha = repo.refs.get(revision or "main", revision)
        return sha if sha in repo.commits else hub_error(404, "RevisionNotFound")

    def _info(self, request, repo_id, revision):
        if isinstance(sha := self.find(request, repo_id, revision), Reply):
            return sha
        siblings = [{"rfilename": path} for path in self.repos[repo_id].commits[sha]]
        return Reply.json({"id": repo_id, "sha": sha, "siblings": siblings})

    def _tree(self, request, repo_id, revision, prefix):
        if isinstance(sha := self.find(request, repo_id, revision), Reply):
            return sha
        files = self.repos[repo_id].commits[sha]
        return Reply.json([_entry(path, data) for path, data in files.items() if path.startswith(prefix)])

    def _resolve(self, request, repo_id, revision, path):
        if isinstance(sha := self.find(request, repo_id, revision, contents=True), Reply):
            return sha
        data = self.repos[repo_id].commits[sha].get(path)
        reply = hub_error(404, "EntryNotFound")
        if data is not None:
            entry = _entry(path, data)
            reply = serve_bytes(request, data, {"ETag": f'"{entry.get("lfs", entry)["oid"]}"'})
        reply.headers["X-Repo-Commit"] = sha
        return reply


def _entry(path, data):
    oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": path, "size": len(data), "oid": oid}
    if path.endswith(_LFS_SUFFIXES):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry


@contextmanager
def running_hub(cache, server=None):
    """Start a Hub, and point huggingface_hub at it, here and in subprocesses, with no token of the user's."""
    with server or HubServer() as hub, pytest.MonkeyPatch.context() as patch:
        settings = {
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN_PATH": str(Path(cache) / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
            patch.setenv(name, str(value))
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(hf_api.api, "endpoint", hub.url)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.delenv("HF_TOKEN", raising=False)
        patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        yield hub
