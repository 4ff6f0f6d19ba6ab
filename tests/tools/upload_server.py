"""The stand-in Hub, with the routes that huggingface_hub uses to upload through Git LFS."""

import base64
import hashlib
import json
from collections import defaultdict

from tests.support.http_server import Reply
from tests.support.hub_server import REPO, HubServer, hub_error


class UploadServer(HubServer):
    def __init__(self):
        super().__init__()
        self.objects, self.private, self.collections = {}, {}, defaultdict(list)
        self.route("POST", "/api/repos/create", self._create)
        self.route("POST", rf"/api/models/{REPO}/branch/(.+)", self._branch)
        self.route("POST", rf"/api/models/{REPO}/preupload/(.+)", self._preupload)
        self.route("POST", rf"/{REPO}\.git/info/lfs/objects/batch", self._batch)
        self.route("PUT", r"/lfs/(\w+)", self._store)
        self.route("POST", rf"/api/models/{REPO}/commit/(.+)", self._commit)
        self.route("POST", "/api/collections", self._new_collection)
        self.route("GET", rf"/api/collections/{REPO}", lambda _, slug: self._collection(slug))
        self.route("POST", rf"/api/collections/{REPO}/items", self._add_item)

    def files(self, repo_id, branch):
        return self.repos[repo_id].commits[self.repos[repo_id].refs[branch]]

    def _create(self, request):
        asked = json.loads(request.body)
        repo_id = f"{asked['organization'] or 'me'}/{asked['name']}"
        exists = repo_id in self.repos
        if not exists:
            self.commit(repo_id, {".gitattributes": b""})
            self.private[repo_id] = asked.get("visibility") == "private" or bool(asked.get("private"))
        return Reply.json({"url": f"{self.url}/{repo_id}"}, 409 if exists else 200)

    def _branch(self, request, repo_id, branch):
        refs = self.repos[repo_id].refs
        if branch in refs:
            return hub_error(409, "Conflict")
        refs[branch] = refs["main"]
        return Reply.json({})

    def _preupload(self, request, repo_id, branch):
        present, entries = self.files(repo_id, branch), []
        for path in (file["path"] for file in json.loads(request.body)["files"]):
            is_large, data = path.endswith(".safetensors"), present.get(path)
            entry = {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            if data is not None:
                digest = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0" % len(data) + data)
                entry["oid"] = digest.hexdigest()
            entries.append(entry)
        return Reply.json({"files": entries})

    def _batch(self, request, repo_id):
        objects = json.loads(request.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.objects:
                entry["actions"] = {"upload": {"href": f"{self.url}/lfs/{entry['oid']}"}}
        return Reply.json({"transfer": "basic", "objects": objects})

    def _store(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            return hub_error(400, "BadRequest")
        self.objects[oid] = request.body
        return Reply()

    def _commit(self, request, repo_id, branch):
        files = dict(self.files(repo_id, branch))
        for line in map(json.loads, request.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.objects[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        sha = self.commit(repo_id, files, branch)
        return Reply.json({"commitUrl": f"{self.url}/{repo_id}/commit/{sha}", "commitOid": sha})

    def _new_collection(self, request):
        asked = json.loads(request.body)
        slug = f"{asked['namespace']}/{asked['title'].lower()}-0123"
        if slug in self.collections:
            return Reply.json({"slug": slug}, 409)
        self.collections[slug] = []
        return self._collection(slug)

    def _add_item(self, request, slug):
        if (item := json.loads(request.body)["item"]["id"]) in self.collections[slug]:
            return hub_error(409, "Conflict")
        self.collections[slug].append(item)
        return self._collection(slug)

    def _collection(self, slug):
        fields = {"title": slug, "owner": {}, "items": [], "position": 0, "private": True, "theme": "", "upvotes": 0}
        return Reply.json({"slug": slug, "lastUpdated": "2026-01-01T00:00:00.000Z", **fields})
