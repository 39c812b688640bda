"""Posts how the run ended, as JSON, to a URL of your own."""

import os
from dataclasses import dataclass

from loratrain import InputError
from loratrain.plugins.notify._notifier import Message, Notifier, post, webhook_url


@dataclass
class Webhook(Notifier):
    """Needs LORATRAIN_WEBHOOK_URL. LORATRAIN_WEBHOOK_TOKEN, if set, is sent as a bearer token."""

    def check(self) -> None:
        self.url = webhook_url("LORATRAIN_WEBHOOK_URL")
        token = os.environ.get("LORATRAIN_WEBHOOK_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("LORATRAIN_WEBHOOK_TOKEN must be one line of ASCII, as a header is.")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def deliver(self, message: Message) -> None:
        content = {"event": message.event, "title": message.title, "text": message.text}
        post(self.url, content | message.facts, self.headers)
