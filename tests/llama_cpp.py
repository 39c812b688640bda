"""The real llama.cpp, on loopback."""

import contextlib
import json
import shutil
import urllib.request
from pathlib import Path

import torch

from services import free_ports, started, wait_until

EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]  # no rounding but the file's own


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, body=None):
        """Posts `body` as JSON, or with none gets."""
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, content, {"Content-Type": "application/json"})
        with self.opener.open(request, timeout=300) as answer:
            return json.load(answer)

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.ask("/health")["status"] == "ok"

    def log_probs(self, tokens, lengths, vocabulary, **options):
        """Of the token that follows each of these `lengths` of `tokens`: [lengths, vocabulary]."""
        found = torch.full((len(lengths), vocabulary), torch.nan)
        for row, length in zip(found, lengths, strict=True):
            body = {"prompt": tokens[:length], "n_predict": 1, "n_probs": vocabulary, "cache_prompt": False}
            # The token that is drawn is of no interest, but half a character would be held back with its list.
            answer = self.ask("/completion", body | {"grammar": 'root ::= "a"'} | options)
            for entry in answer["completion_probabilities"][0]["top_logprobs"]:
                row[entry["id"]] = entry["logprob"]
        return found


@contextlib.contextmanager
def llama_server(model, *flags, context=256):
    """Serves a GGUF file until the block ends. The log is beside the file's folder."""
    assert shutil.which("llama-server"), "llama-server is not on the PATH: see tests/programs.sh"
    (port,) = free_ports(1)
    log = Path(model).absolute().parent.with_name(f"llama-server-{port}.log")
    command = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", port, "--ctx-size", context]
    command += ["--threads", 1, "--threads-http", 2, "--parallel", 1, "--device", "none", "--fit", "off"]
    command += ["--offline", "--no-webui", "--no-warmup", "--cache-ram", 0]
    server = Server(port)
    with started(*command, *flags, log=log) as process:

        def is_up():
            assert process.poll() is None, log.read_text(errors="replace")[-3000:]
            return server.is_up()

        wait_until(is_up)
        yield server
