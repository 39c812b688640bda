"""Stands in for Google's `colab` program, with its exit statuses. A runtime's /content is a folder in FAKE_COLAB."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

home = Path(os.environ["FAKE_COLAB"])
parser = argparse.ArgumentParser()
parser.add_argument("--auth", choices=["oauth2", "adc"], required=True)
verbs = parser.add_subparsers(dest="verb")
for verb in ("new", "status", "stop", "upload", "download", "exec"):
    (own := verbs.add_parser(verb)).add_argument("-s", required=True)
    for flag in {"new": ["--gpu"], "exec": ["-f", "--timeout"]}.get(verb, ["source", "target"] * ("load" in verb)):
        own.add_argument(flag)
given = parser.parse_args()
runtime = home / given.s
with (home / "history").open("a") as history:
    print(*sys.argv[1:], Path(given.f).read_text() if given.verb == "exec" else "", file=history)

if given.verb == "new":
    if (home / "full").exists():
        stream = getattr(sys, (home / "full").read_text() or "stderr")
        print("[colab] Allocation refused (precondition failed).", file=stream)
        sys.exit(1)
    runtime.mkdir()
    print("[colab] Session READY.")
elif not runtime.exists():
    print(f"[colab] Session '{given.s}' not found.")
    sys.exit(given.verb not in ("status", "stop"))
elif given.verb == "status":
    print(f"[{given.s}] ENDPOINT | Hardware: A100 | Shape: Standard | Variant: GPU | Status: IDLE")
elif given.verb == "stop":
    shutil.rmtree(runtime)
elif given.verb == "exec":  # with none of the caller's variables, and whatever the code's own outcome
    bare = {"PATH": os.environ["PATH"], "HOME": str(runtime)}
    subprocess.run([sys.executable, given.f], cwd=runtime, env=bare, timeout=float(given.timeout or 30))
else:
    source, target = (name.replace("/content", str(runtime)) for name in (given.source, given.target))
    if not Path(source).exists():
        print(f"[colab] Download failed: File or directory not found: {given.source}")
        sys.exit(1)
    shutil.copyfile(source, target)
