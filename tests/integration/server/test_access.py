"""Addresses, tokens and TLS. test_http.py checks what the default settings refuse."""

import json
import ssl

import httpx
import pytest

from servekit.common.samples import sample
from servekit.server.client import Client, Refused, UntrustedCertificate
from servekit.server.config.tls import client_context
from tests.foreign import foreign
from tests.front import Visitor
from tests.support import ROOT, free_port, key_pair, plain


def test_every_command_finds_the_keys_and_the_certificate(built):
    port = free_port()
    built.configure("disable_token_authorization=false")
    built.write("samples/cat.jpg", sample("cat.jpg"))
    built.write("loadtests/locustfile.py", (ROOT / "loadtests/locustfile.py").read_text())
    certificate, key = key_pair(built, "server")
    trust = ssl.create_default_context(cafile=certificate)
    key.write_bytes(b"\xef\xbb\xbfBag Attributes\r\n" + key.read_bytes().replace(b"\n", b"\r\n"))
    hosts = "--management-host", "127.0.0.2", "--metrics-host", "127.0.0.3"
    tls = "--tls-cert", certificate, "--tls-key", key
    built.call("serve", "--detach", "--allow-deploy", "--port", port, *hosts, *tls)

    listening = built.server_processes()[0].net_connections("inet")
    addresses = {(each.laddr.ip.removeprefix("::ffff:"), each.laddr.port) for each in listening}
    assert {(f"127.0.0.{n + 1}", port + n) for n in range(3)} <= addresses
    keys = built.root / "key_file.json"
    assert keys.stat().st_mode & 0o777 == 0o600

    def status(token, verify=trust):
        url, headers = f"https://localhost:{port}/predictions/colours", {"Authorization": token}
        arguments = {"headers": headers, "verify": verify, "trust_env": False, "timeout": 60}
        return httpx.post(url, content=plain("blue"), **arguments).status_code

    token = built.call("token").stdout.strip()
    assert json.loads(keys.read_text())["inference"]["key"] == token
    assert (status(f"Bearer {token}"), status("Bearer wrong")) == (200, 400)
    with httpx.Client(base_url=f"https://localhost:{port}", verify=trust, trust_env=False) as guest:
        for route in ("/ui", "/ping", "/v2/health/ready", "/v2/models/colours/ready"):
            assert guest.get(route).is_success
        for route in ("/v2", "/openapi.json", "/v2/models/colours", "/api-description"):
            assert guest.get(route).json()["type"] == "InvalidKeyException"
        management = built.server.state.management_url
        assert guest.put(f"{management}/servekit/stopping").status_code == 400
        headers = {"Authorization": f"Bearer {built.server.token('management')}"}
        assert not guest.put("/servekit/stopping", headers=headers).is_success
    assert built.call("token", "--management").stdout.strip() != token
    other, url = key_pair(built, "other")[0], built.server.state.inference_url
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        status(f"Bearer {token}", client_context(other))
    with pytest.raises(UntrustedCertificate):
        Client(url, "", lambda _: token, 60, certificate=other).predict("colours", b"")
    with pytest.raises(Refused) as refused:
        Client(url, "", lambda _: "wrong", 60, certificate=certificate).predict("colours", b"")
    assert refused.value.error_type == "InvalidKeyException"  # `stream` retries on this

    built.call("predict", "colours", "samples/cat.jpg")
    built.call("deploy", "colours")
    built.call("bench", "colours", "--users", 1, "--runs", 1, "--duration", 0.3, "--warm-up", 0)
    built.shell("locust -f loadtests/locustfile.py --headless -u 2 -r 50 -t 3s --warm-up 0")
    written = [*built.root.glob("results/*/*"), *built.server.logs.folder.iterdir()]
    assert len(written) > 2
    assert not any(token.encode() in path.read_bytes() for path in written)

    remote = {"url": f"http://127.0.0.3:{port + 2}/other.mar"}  # closed even with --allow-deploy
    refusal = httpx.post(f"{management}/models", params=remote, headers=headers, trust_env=False)
    assert "does not match any allowed URL" in refusal.text
    built.call("stop")
    assert not keys.exists()


TELLTALE = """
import os

def handle(batch, context):
    return [str([os.environ, context.get_all_request_header(0)])] if batch else []
"""


def test_own_tokens_rotate_and_reach_no_worker_and_generated_ones_last(folder):
    old, new = "o" * 32, "n" * 32
    folder.configure("disable_token_authorization=false")
    archive = foreign(folder, "telltale", "tokenizer", handler=TELLTALE)

    def ask(token):
        return Visitor(folder).ask("tokenizer", headers={"Authorization": f"Bearer {token}"})

    with folder.serving(archive) as server:
        generated = server.token("inference"), server.token("management")
        assert min(map(len, generated)) >= 43
        with Visitor(folder).connection() as connection:  # refused with none of its body sent
            connection.socket.sendall(b"PUT /predictions/m HTTP/1.1\r\nContent-Length: 99\r\n\r\n")
            assert "InvalidKeyException" in connection.reply()[1]
    with folder.serving(archive, SERVEKIT_TOKEN=f"{new}, {old}\n") as server:
        replies = [ask(token) for token in (new, old, generated[0])]
        assert [each.status_code for each in replies] == [200, 200, 400]
        assert (server.token("inference"), server.token("management")) == (new, generated[1])
        assert server.client.describe("tokenizer")["modelName"] == "tokenizer"
        logs = [path.read_text() for path in server.logs.folder.iterdir()]
        processes = [str([each.cmdline(), each.environ()]) for each in folder.server_processes()]
        assert not any(old in e or new in e for e in [replies[0].text, *logs, *processes])
    with folder.serving(archive):
        assert ask(generated[0]).is_success
