"""A real `vllm serve`, on the platform in tests/vllm/cpu."""

import json
import os
import sys

from tests.support.serving import NEW_TOKENS, ROOT, Server

_FLAGS = (
    *("--served-model-name", "model", "--load-format", "weightlib", "--dtype", "float32", "--enforce-eager"),
    *("--max-model-len", "128", "--max-num-seqs", "2", "--kv-cache-memory-bytes", str(128 << 20)),
    *("--no-enable-prefix-caching", "--skip-tokenizer-init"),
)


class VllmServer(Server):
    """`scratch` is a folder for the log. `flags` override the usual ones, and `extra` is the loader's config."""

    def __init__(self, scratch, model, *flags, extra=None, environment=None):
        paths = [_advertise_platform(scratch), ROOT, os.environ.get("PYTHONPATH")]
        usual = {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "VLLM_SERVER_DEV_MODE": "1",  # For /collective_rpc.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *_FLAGS, *flags]
        command += ["--model-loader-extra-config", json.dumps(extra or {}, default=str)]
        super().__init__(command, scratch / "vllm.log", usual | (environment or {}))

    def generate(self, prompt):
        body = {"model": "model", "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        status, text = self.request("/v1/completions", body)
        assert status == 200, text
        (choice,) = json.loads(text)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def call(self, method, **kwargs):
        """Call a method of every worker. Returns the status and text of the answer."""
        return self.request("/collective_rpc", {"method": method, "kwargs": kwargs})


def _advertise_platform(scratch):
    """A folder whose presence on the path makes vLLM find the platform plugin."""
    record = scratch / "plugin" / "torch_platform-0.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-platform\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[vllm.platform_plugins]\ntorch = tests.vllm.cpu:platform\n")
    return record.parent
