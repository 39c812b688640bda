"""Sends an email on how the run ended."""

import os
import re
import smtplib
import ssl
from dataclasses import dataclass
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from typing import Literal

from loratrain import InputError, limits
from loratrain.plugins._services import cause, secret
from loratrain.plugins.notify._notifier import Later, Message, Notifier


@dataclass
class Email(Notifier):
    """Over SMTP, always with verified TLS. Logs in with SMTP_USER and SMTP_PASSWORD, if they are set."""

    to: tuple[str, ...] = ()
    """The recipients' addresses."""
    sender: str | None = None
    """The sender's address. Default: SMTP_USER if that is one, or else the first recipient."""
    host: str | None = None
    """The mail server. Default: SMTP_HOST."""
    port: int = limits(587, 1, 2**16)
    """Its port."""
    tls: Literal["auto", "starttls", "implicit"] = "auto"
    """auto is implicit on port 465, and starttls on any other."""
    ca_file: str | None = None
    """Certificates to trust in place of the system's, for a server of your own."""

    def check(self) -> None:
        self.server = self.host or os.environ.get("SMTP_HOST", "")
        self.user = os.environ.get("SMTP_USER", "")
        if not self.to or not self.server:
            raise InputError("The email plugin needs --email.to ADDRESS and --email.host SERVER.")
        self.password = secret("SMTP_PASSWORD", "SMTP_USER's password") if self.user else ""
        default_sender = self.user if "@" in self.user else self.to[0]
        self.origin = self.sender or default_sender
        for address in (*self.to, self.origin):
            if not re.fullmatch(r"[\w.%+'=-]+@[\w.-]+", address):
                raise InputError(
                    f"{address!r} is no email address. Write each as name@example.com, with spaces between."
                )
        try:
            self.context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InputError(f"--email.ca-file {self.ca_file} has no certificates: {error.strerror}.") from None

    def deliver(self, message: Message) -> None:
        try:
            self._send(self._compose(message))
        except (smtplib.SMTPServerDisconnected, ConnectionError, TimeoutError) as error:
            raise Later(cause(error)) from None
        except smtplib.SMTPResponseException as error:
            if 400 <= error.smtp_code < 500:  # SMTP's temporary failures
                raise Later(cause(error)) from None
            raise

    def _compose(self, message: Message) -> EmailMessage:
        mail = EmailMessage()
        mail["Subject"] = message.title.replace("=?", "= ?")  # or it would be decoded, line breaks and all
        mail["From"] = self.origin
        mail["To"] = ", ".join(self.to)
        mail["Date"] = formatdate(localtime=True)
        mail["Message-ID"] = make_msgid(domain=self.origin.rpartition("@")[2])
        mail.set_content(message.text, cte="quoted-printable")
        return mail

    def _send(self, mail: EmailMessage) -> None:
        is_implicit = self.tls == "implicit" or (self.tls == "auto" and self.port == 465)
        server: smtplib.SMTP
        if is_implicit:
            server = smtplib.SMTP_SSL(self.server, self.port, timeout=10, context=self.context)
        else:
            server = smtplib.SMTP(self.server, self.port, timeout=10)
        with server:
            if not is_implicit:
                server.starttls(context=self.context)
            if self.user:
                server.login(self.user, self.password)
            server.send_message(mail, self.origin, self.to)
