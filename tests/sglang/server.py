"""A real SGLang server, on its own CPU engine with plain torch attention."""

import json
import os
import secrets
import sys

from tests.support.serving import NEW_TOKENS, ROOT, Server

#: SGLang takes updates only with a key.
_KEY = secrets.token_hex()
_FLAGS = (
    *("--admin-api-key", _KEY),
    *("--device", "cpu", "--load-format", "weightlib", "--dtype", "float32", "--attention-backend", "torch_native"),
    *("--context-length", "128", "--max-total-tokens", "512", "--max-running-requests", "2"),
    *("--disable-radix-cache", "--disable-overlap-schedule", "--skip-tokenizer-init", "--skip-server-warmup"),
)


class SglangServer(Server):
    """`scratch` is a folder for the log. `flags` override the usual ones, and `extra` is the loader's config."""

    headers = Server.headers | {"Authorization": f"Bearer {_KEY}"}

    def __init__(self, scratch, model, *flags, extra=None):
        environment = {
            "PYTHONPATH": os.pathsep.join(str(path) for path in (ROOT, os.environ.get("PYTHONPATH")) if path),
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-m", "tests.sglang.launch", "--model-path", model, *_FLAGS, *flags]
        command += ["--model-loader-extra-config", json.dumps(extra or {}, default=str)]
        super().__init__(command, scratch / "sglang.log", environment)

    def generate(self, prompt):
        sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        status, text = self.request("/generate", body)
        assert status == 200, text
        logprobs, tokens, _ = zip(*json.loads(text)["meta_info"]["output_token_logprobs"], strict=True)
        return list(tokens), list(logprobs)

    def update(self, model, **more):
        """The answer of `update_weights_from_disk`."""
        return json.loads(self.request("/update_weights_from_disk", {"model_path": model, **more})[1])
