"""Tells a Slack channel how the run ended."""

import html
from dataclasses import dataclass

from loratrain.plugins.notify._notifier import Message, Notifier, post, webhook_url

MOST_CHARACTERS = 3000


@dataclass
class Slack(Notifier):
    """Needs an incoming webhook in SLACK_WEBHOOK_URL."""

    def check(self) -> None:
        self.url = webhook_url("SLACK_WEBHOOK_URL")

    def deliver(self, message: Message) -> None:
        text = f"{message.title}\n{message.text}"[:MOST_CHARACTERS]
        text = html.escape(text, quote=False)  # so that <!channel> mentions nobody
        post(self.url, {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False})
