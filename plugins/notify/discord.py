"""Tells a Discord channel how the run ended."""

from dataclasses import dataclass

from loratrain.plugins.notify._notifier import Message, Notifier, post, webhook_url

MOST_CHARACTERS = 2000


@dataclass
class Discord(Notifier):
    """Needs a webhook in DISCORD_WEBHOOK_URL. For a forum channel, end it with ?thread_id=ID."""

    def check(self) -> None:
        url = webhook_url("DISCORD_WEBHOOK_URL")
        self.url = f"{url}{'&' if '?' in url else '?'}wait=true"  # or it answers before it has kept the message

    def deliver(self, message: Message) -> None:
        text = f"{message.title}\n{message.text}".replace("`", "'")  # in a code block, which it must not close
        text = text.encode("utf-16-le", "replace")[: 2 * (MOST_CHARACTERS - 8)].decode("utf-16-le", "ignore")
        post(self.url, {"content": f"```\n{text}\n```", "allowed_mentions": {"parse": []}})
