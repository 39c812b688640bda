"""The real Ollama, on loopback, with a home of its own and no way out."""

import contextlib
import os
import shutil
import socket
import subprocess

from llama_cpp import Server
from services import free_ports, started, wait_until

OPTIONS = {"num_thread": 1}


class Ollama(Server):
    def __init__(self, port, environment, log):
        super().__init__(port)
        self.environment = environment
        self.log = log

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.ask("/api/version")

    def create(self, name, modelfile):
        command = ["ollama", "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def chat(self, name, messages, **request):
        body = {"model": name, "messages": messages, "stream": False, "options": OPTIONS | {"num_predict": 40}}
        return self.ask("/api/chat", body | request)

    def prompt(self, name, messages):
        """The text that it would tokenise."""
        return self.chat(name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]

    def ids(self, name, text):
        """Without BOS, and followed by those of a short answer: it has no call that only tokenises."""
        options = OPTIONS | {"num_predict": 1}
        body = {"model": name, "prompt": text, "template": "{{ .Prompt }}", "stream": False, "options": options}
        return self.ask("/api/generate", body)["context"]

    def log_probs(self, name, text, count):
        """Of the `count` likeliest tokens after the text, and the number of tokens that it read."""
        body = {"model": name, "prompt": text, "raw": True, "stream": False, "options": OPTIONS | {"num_predict": 1}}
        # The token that is drawn is of no interest, but a stop token or half a character comes with no list.
        body |= {"logprobs": True, "top_logprobs": count, "format": {"enum": ["a"]}}
        answer = self.ask("/api/generate", body)
        return [entry["logprob"] for entry in answer["logprobs"][0]["top_logprobs"]], answer["prompt_eval_count"]


@contextlib.contextmanager
def ollama_server(home):
    assert shutil.which("ollama"), "ollama is not on the PATH: see tests/programs.sh"
    (port,) = free_ports(1)
    with socket.socket() as closed:  # bound and not listening: a request to any other host is refused here
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "HTTP_PROXY": proxy, "HTTPS_PROXY": proxy}
        environment |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(home / "models")}
        environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
        server = Ollama(port, environment, home / "log")
        with started("ollama", "serve", log=server.log, env=environment) as process:

            def is_up():
                assert process.poll() is None, server.log.read_text(errors="replace")[-3000:]
                return server.is_up()

            wait_until(is_up)
            yield server
