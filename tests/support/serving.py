"""An engine's server in a process of its own, on loopback, and what transformers says that it should generate."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import ClassVar

import pytest
import torch

ROOT = Path(__file__).parents[2]
#: Keeps the engines on loopback, with their telemetry off.
ENGINE_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PROMPT = [1, 17, 33, 60, 5, 64]
NEW_TOKENS = 8
_TIMEOUT = 600


class Server:
    """Runs `command` with --host and --port, for as long as it is used as a context manager."""

    headers: ClassVar = {"Content-Type": "application/json"}

    def __init__(self, command, log, environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(self._port)]
        self._environment = os.environ | ENGINE_ENVIRONMENT | {"HF_HUB_OFFLINE": "1"} | environment
        self._log = log
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment, start_new_session=True
            )
        try:
            self._wait_until_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def request(self, path, body=None):
        """The status and text of the answer. With a body it is a POST."""
        data = None if body is None else json.dumps(body, default=str).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}{path}", data, self.headers)
        try:
            answer = self._opener.open(request, timeout=_TIMEOUT)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.read().decode()

    def generate(self, prompt):
        """The `NEW_TOKENS` greedy tokens, and the logprob of each."""
        raise NotImplementedError

    def assert_serves(self, model, prompt=PROMPT, tolerance=1e-3):
        """Each token is the most likely one by transformers' `model`, and has its logprob."""
        tokens, logprobs = self.generate(prompt)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        best = logits.float().log_softmax(-1).max(-1)
        assert len(tokens) == NEW_TOKENS and tokens == best.indices.tolist()
        assert logprobs == pytest.approx(best.values.tolist(), abs=tolerance)

    def _wait_until_up(self):
        deadline = time.monotonic() + _TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self.request("/health")[0] == 200:
                    return
            time.sleep(1)
        raise RuntimeError(f"the server did not start:\n{self.log[-8000:]}")
