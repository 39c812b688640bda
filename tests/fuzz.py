"""Fuzzes one of our parsers with atheris, under a memory cap: python tests/fuzz.py TARGET SECONDS FOLDER.

Every input must end in a result or an InputError. One that does not is written to FOLDER as fault-*.
"""

import contextlib
import io
import json
import os
import resource
import sys
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["loratrain"], enable_loader_override=False):
    from loratrain import InputError, arguments
    from loratrain.launch.pipeline import manifest
    from loratrain.launch.sweep.space import Space
    from loratrain.prepare.examples import Encoder
    from loratrain.prepare.origin import Origin
    from loratrain.prepare.windows import Converter, windows

MEMORY_BYTES = 2 * 2**30
SLOWEST_SECONDS = 20
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TURNS = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "tool_calls": [CALL]}]
TURNS += [{"role": "tool", "content": "1"}, {"role": "assistant", "content": "b", "weight": 1, "reasoning": "c"}]
ROWS = [
    {"messages": TURNS, "tools": [CALL]},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "s"},
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
    {"prompt": "a", "chosen": "b", "rejected": [{"role": "assistant", "content": "c"}]},
    {"text": "a", "label": 1.5},
]
TABLES = ['prompt,response\r\na,"b ""c""\nd"\r\n', "Title\n\ntext;label\ncafé;1,5\n", "sep=|\ntext\tlabel\na\t1\n"]
WORDS = "--lora.r|8|--lora.targets|a|b|seed=3|--data.no-shuffle|lora.targets=[a,b]|--notes=${A:-b}|variables.a=1"
SEEDS = {
    "rows": [json.dumps(row).encode() for row in ROWS]
    + [json.dumps(x).encode() for x in (ROWS[2:], {"data": ROWS[2:]})],
    "tables": [text.encode(code) for text in (*TABLES, "a line\n\nanother") for code in ("utf-8", "utf-16", "cp1252")],
    "settings": [b"\0" + WORDS.encode(), b"\0base: &a {r: 1}\nlora: {<<: *a}", b"\0A=1\nexport B='${A}'"],
    "launch": [],
}
SEEDS["settings"] += [b"\1" + (EXAMPLES / name).read_bytes() for name in ("orders.yaml", "scratch.yaml", "diloco.yaml")]
SEEDS["launch"] += [
    b"\0" + (EXAMPLES / "sweep.yaml").read_bytes(),
    b"\1" + (EXAMPLES / "manifest-cloud.yaml").read_bytes(),
]
SEEDS["launch"] += [b"\0method: random\nparameters: {a: {distribution: q_log_uniform_values, min: 1, max: 9, q: 2}}"]


def data_file(name):
    converters = []
    for task in ("sft", "dpo", "regression", "pretrain"):
        settings = arguments.parse(["model.name=None", f"task={task}", "data.cache_dir=cache"])
        converters.append(Converter(Encoder(Origin(settings).tokenizer, settings.data), settings.objective))

    def read(content):
        Path(name).write_bytes(content)
        for converter in converters:
            with contextlib.suppress(InputError):
                for window in windows(converter.read(Path(name)), Path(name)):
                    converter(window)

    return read


def settings(content):
    """As a command line, as YAML or as .env, by the first byte."""
    kind = content[0] % 3 if content else 0
    text = content[1:]
    Path(".env").write_bytes(text if kind == 2 else b"")
    words = []
    if kind == 0:
        words = os.fsdecode(text).replace("\0", "").split("|")
    elif kind == 1:
        Path("settings.yaml").write_bytes(text)
        words = ["--config", "settings.yaml"]
    before = dict(os.environb)
    try:
        if not {"-h", "--help"} & set(words):
            found = arguments.parse(words)
            found.saved(), found.folder(), found.notices()
    finally:
        os.environb.clear()
        os.environb.update(before)


def launch(content):
    """As a sweep file or as a manifest."""
    Path("file.yaml").write_bytes(content[1:])
    if content[:1] == b"\1":
        manifest.read(["file.yaml"], "")
    elif (space := Space.read(Path("file.yaml"))).method != "grid" or space.grid_size():
        space.settings(space.point(0, 0, []))


def main(target, seconds, folder):
    (corpus := Path(folder, "corpus").absolute()).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for number, seed in enumerate(SEEDS[target]):
        (corpus / f"seed-{number}").write_bytes(seed)
    parse = globals().get(target) or data_file({"rows": "rows.jsonl", "tables": "table.csv"}[target])
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))

    def one(content):
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                parse(content)
        except InputError:
            pass
        except (Exception, SystemExit) as error:  # noted by its place, so that one run finds them all
            *_, frame = (x for x in traceback.extract_tb(error.__traceback__) if "site-packages" not in x.filename)
            note = f"{content!r}\n{''.join(traceback.format_exception(error, limit=-4))}"
            Path(f"fault-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}").write_text(
                note, errors="replace"
            )

    flags = [f"-max_total_time={seconds}", f"-timeout={SLOWEST_SECONDS}", "-max_len=2048", "-seed=1", "-verbosity=0"]
    atheris.Setup([sys.argv[0], str(corpus), "-print_final_stats=1", *flags], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
