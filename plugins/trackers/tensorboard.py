"""Writes event files for TensorBoard."""

import html
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain import user_path
from loratrain.plugins.trackers._tracker import Start, Tracker


@dataclass
class Tensorboard(Tracker):
    """See them with `tensorboard --logdir runs`."""

    dir: str | None = None
    """The events go to DIR/NAME. Default: tensorboard/ in the run folder."""

    package = "tensorboard"

    def open(self, start: Start) -> str:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = user_path(self.dir) / start.name if self.dir else Path(start.folder, "tensorboard")
        self.events = EventFileWriter(str(folder), flush_secs=5)
        # Tells TensorBoard to forget the steps that are about to be made again.
        first_step = start.step + 1 if start.step else 0
        self.write(first_step, session_log=SessionLog(status=SessionLog.START))
        self.write_text(start.step, "settings", json.dumps(start.settings, indent=2, ensure_ascii=False))
        return str(folder)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self.write(step, summary={"value": scalars})

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        texts = [f"> {sample['prompt']}\n{sample['answer']}" for sample in samples]
        self.write_text(step, "samples", "\n\n".join(texts))

    def close(self, status: str) -> None:
        self.events.close()

    def write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.events.add_event(Event(wall_time=time.time(), step=step, **content))

    def write_text(self, step: int, tag: str, text: str) -> None:
        verbatim = f"<pre>{html.escape(text)}</pre>"  # or it would be read as Markdown
        tensor = {"dtype": "DT_STRING", "string_val": [verbatim.encode()]}
        value = {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self.write(step, summary={"value": [value]})
