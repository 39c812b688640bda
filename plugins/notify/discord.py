"""Tells a Discord channel how the run ended."""

from dataclasses import dataclass

from loratrain.plugins.notify._notifier import Message, Notifier, post, webhook_url

MOST_CHARACTERS = 2000
CODE_BLOCK = "```\n{}\n```"


@dataclass
class Discord(Notifier):
    """Needs a webhook in DISCORD_WEBHOOK_URL. For a forum channel, end it with ?thread_id=ID."""

    def check(self) -> None:
        url = webhook_url("DISCORD_WEBHOOK_URL")
        separator = "&" if "?" in url else "?"
        self.url = f"{url}{separator}wait=true"  # or it answers before it has kept the message

    def deliver(self, message: Message) -> None:
        text = f"{message.title}\n{message.text}".replace("`", "'")  # it must not close the code block
        text = _shortened(text, MOST_CHARACTERS - len(CODE_BLOCK.format("")))
        post(self.url, {"content": CODE_BLOCK.format(text), "allowed_mentions": {"parse": []}})


def _shortened(text: str, length: int) -> str:
    """By UTF-16 code units, of which an emoji takes two."""
    return text.encode("utf-16-le", "replace")[: 2 * length].decode("utf-16-le", "ignore")
