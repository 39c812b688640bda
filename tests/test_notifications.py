"""Against loopback servers: a stand-in for the webhooks, and a real mail server with TLS and a login."""

import email
import email.policy
import ssl
import subprocess
from pathlib import Path

import pytest

from loratrain import InputError

from helpers import MISHAP, result, train_here
from services import free_ports

HOSTILE = "<!channel> @everyone ```<@U1> & =?utf-8?q?=0ABcc:_x?=\r\nBcc: other@example.org ü"


@pytest.fixture
def failing():
    code = "import os\nfrom loratrain.plugins import Plugin\nclass Fail(Plugin):\n    def on_start(self, run):\n"
    code += f"        raise ValueError({HOSTILE!r} + os.environ.get('SLACK_WEBHOOK_URL', '') + '🙂' * 3000)\n"
    Path("fail.py").write_text(code, encoding="utf-8")
    return ["--plugins", "./fail.py", "--output-dir", HOSTILE]


def test_each_event_is_told_once_and_can_be_switched_off(inbox, tiny, monkeypatch):
    flags = [*tiny, "--plugins", "webhook", "slack", MISHAP, "--slack.no-preemption", "--slack.no-provider-change"]
    flags += ["--plugins", "discord", "--discord.no-success", "--discord.no-failure", "--discord.no-early-stop"]
    monkeypatch.setenv("LORATRAIN_WEBHOOK_TOKEN", "planted-bearer")
    monkeypatch.setenv("LORATRAIN_PROVIDER", "colab")
    train_here(*flags, "--mishap.step", 2)
    monkeypatch.setenv("LORATRAIN_PROVIDER", "aws")
    run = train_here(*flags)
    train_here(*flags)  # nothing to do, so nothing to tell
    last = result(run)["last"]["val_loss"]
    train_here(*flags, "--max-steps", 9, "--eval-every", 1, "--plugins", "early_stop", "--early-stop.min-gain", 9)
    with pytest.raises(InputError):
        train_here(*flags, "--data.path", "absent.jsonl")

    told = inbox.to("loratrain")
    assert [one["event"] for one in told] == ["preemption", "provider_change", "success", "early_stop", "failure"]
    assert len(inbox.to("discord")) == 2
    assert (told[1]["from"], told[1]["to"]) == ("colab", "aws")
    assert (told[2]["step"], told[2]["metrics"]["val_loss"]) == (3, last)
    assert "absent.jsonl" in told[4]["error"]
    assert inbox.posts[0]["headers"]["Authorization"] == "Bearer planted-bearer"
    titles = [one["text"].splitlines()[0] for one in inbox.to("slack")]
    assert titles == [f"loratrain: run {what}" for what in ("finished", "early stopped", "failed")]


def test_names_and_errors_stay_text(inbox, tiny, failing):
    with pytest.raises(ValueError, match="everyone"):
        train_here(*tiny, *failing, "--plugins", "slack", "discord")
    (slack,), (discord,) = inbox.to("slack"), inbox.to("discord")
    assert "&lt;!channel&gt; @everyone" in slack["text"]
    assert "<" not in slack["text"]
    assert (slack["mrkdwn"], "link_names" in slack) == (False, False)
    assert discord["allowed_mentions"] == {"parse": []}
    assert discord["content"].count("`") == 6
    assert len(discord["content"].encode("utf-16-le")) <= 4000
    assert inbox.posts[-1]["path"].endswith("?wait=true")
    assert "${SLACK_WEBHOOK_URL}" in discord["content"]
    assert "planted" not in str([slack, discord])


def test_a_rate_limit_is_waited_out(inbox, tiny, capsys):
    inbox.answers = [(429, {"Retry-After": 1}, b'{"retry_after": 1.6}'), (503, {}, b"")]
    train_here(*tiny, "--plugins", "discord")
    first, second, _ = (post["at"] for post in inbox.posts)
    assert second - first >= 1.6
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((404, {}, b"no_service"), "answered 404"),
        ((302, {"Location": "/elsewhere"}, b""), "answered 302"),
        ((429, {"Retry-After": 600}, b""), "600 seconds"),
        (None, "no answer in 1.5 seconds"),
    ],
)
def test_a_message_that_is_not_taken_costs_one_warning(inbox, tiny, capsys, answer, said):
    inbox.answers, inbox.delay = [answer] * bool(answer), 0 if answer else 5
    assert result(train_here(*tiny, "--plugins", "slack", "--slack.wait-seconds", 1.5))["status"] == "finished"
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "slack" in line]
    assert said in warning
    assert "planted" not in warning
    assert len(inbox.posts) == 1


def test_missing_settings_are_refused_before_training(tiny, monkeypatch):
    monkeypatch.delenv("SLACK_WEBHOOK_URL", raising=False)
    monkeypatch.setenv("DISCORD_WEBHOOK_URL", "discord.example/planted")
    for flags, message in {
        ("slack",): "SLACK_WEBHOOK_URL is not set",
        ("discord",): "must be a URL",
        ("email", "--email.host", "127.0.0.1", "--email.to", "a@example.org\nBcc: b"): "no email address",
    }.items():
        with pytest.raises(InputError, match=message):
            train_here(*tiny, "--plugins", *flags)
    assert not Path("run").exists()


@pytest.mark.services
@pytest.mark.parametrize("tls", ["starttls", "implicit"])
def test_mail_goes_only_over_verified_tls_and_its_headers_are_ours(tiny, failing, monkeypatch, capsys, tls):
    from aiosmtpd.controller import Controller
    from aiosmtpd.smtp import AuthResult

    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -days 2 -subj /CN=localhost"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    context, received, logins = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), [], []
    context.load_cert_chain("cert.pem", "key.pem")

    class Keep:
        async def handle_DATA(self, server, session, envelope):
            received.append(envelope)
            return "250 OK"

    def authenticator(server, session, envelope, mechanism, given):
        logins.append(given.password)
        return AuthResult(success=given.password == b"planted-password", handled=False)

    (port,) = free_ports(1)
    options = {"tls_context": context, "require_starttls": True, "auth_required": True}
    options = options if tls == "starttls" else {"ssl_context": context, "auth_require_tls": False}
    server = Controller(Keep(), hostname="127.0.0.1", port=port, authenticator=authenticator, **options)
    monkeypatch.setenv("SMTP_USER", "trainer@example.org")
    monkeypatch.setenv("SMTP_PASSWORD", "planted-password")
    flags = [*tiny, "--plugins", "email", "--email.host", "127.0.0.1", "--email.port", port, "--email.tls", tls]
    flags += ["--email.to", "team@example.org"]
    server.start()
    try:
        train_here(*flags)
        assert "CERTIFICATE_VERIFY_FAILED" in capsys.readouterr().err
        assert not logins
        with pytest.raises(ValueError, match="everyone"):
            train_here(*flags, *failing, "--email.ca-file", "cert.pem")
    finally:
        server.stop()
    (envelope,) = received
    mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.mail_from, envelope.rcpt_tos, mail["Bcc"]) == ("trainer@example.org", ["team@example.org"], None)
    assert mail["Subject"].endswith("Bcc: other@example.org ü failed")
    assert "ValueError: <!channel>" in mail.get_content()
    assert logins == [b"planted-password"]
