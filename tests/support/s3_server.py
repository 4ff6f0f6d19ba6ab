"""moto's S3 server on loopback, behind the request log and the faults of `LoopbackServer`."""

import os
from contextlib import contextmanager

import fsspec
import pytest
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.test import Client

from tests.support.http_server import LoopbackServer, Reply

BUCKET = "weights"
KEY, SECRET = "dummy-access-key", "dummy-secret-key"


class S3Server(LoopbackServer):
    def __init__(self):
        super().__init__()
        self._app = create_backend_app("s3")
        self.route("GET HEAD PUT POST DELETE", "/.*", self._forward)
        self._call("PUT", f"/{BUCKET}")

    def put(self, path, data):
        assert self._call("PUT", f"/{BUCKET}/{path}", data=data).status_code == 200

    def delete(self, path):
        self._call("DELETE", f"/{BUCKET}/{path}")

    def _call(self, method, path, headers=None, **options):
        headers = headers or {"Authorization": f"AWS4-HMAC-SHA256 Credential={KEY}/20200101/us-east-1/s3/aws4_request"}
        return Client(self._app).open(path, method=method, headers=headers, **options)

    def _forward(self, request):
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        reply = self._call(request.method, request.path, headers, query_string=request.query, data=request.body)
        ours = ("date", "server") if request.method == "HEAD" else ("date", "server", "content-length")
        return Reply(reply.status_code, reply.data, {k.title(): v for k, v in reply.headers if k.lower() not in ours})


@contextmanager
def running_s3():
    """Start S3, and point s3fs at it with dummy credentials, so that it looks nowhere else for any."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        with S3Server() as s3:
            # botocore's own retries would sleep, and hide whether weightlib's work.
            settings = {"key": KEY, "secret": SECRET, "endpoint_url": s3.url}
            settings["client_kwargs"] = {"region_name": "us-east-1"}
            settings["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
            patch.setitem(fsspec.config.conf, "s3", settings)
            patch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)
            yield s3
