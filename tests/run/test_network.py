"""A dry run reads from the network and sends nothing. Every server here is a mock on the loopback address."""

import contextlib
import http.server
import os
import shutil
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from torch_fake.sandbox.requests import is_read

everywhere = pytest.mark.parametrize("overlay", [None, "kernel", "python"])
guarded = pytest.mark.parametrize("overlay", ["kernel", "python"])


@pytest.fixture
def server(monkeypatch):
    """The address of a local server, and the methods of the requests that have reached it."""
    methods = []

    class Recording(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            methods.append(self.command)
            self.send_response(204)
            self.end_headers()

        do_PUT = do_POST = do_HEAD = do_PATCH = do_GET

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with http.server.HTTPServer(("127.0.0.1", 0), Recording) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://localhost:{running.server_port}", methods
        running.shutdown()


@pytest.fixture
def services():
    """Source that names a TCP, a UDP and a Unix socket, and a function that says which of them were reached."""
    with contextlib.ExitStack() as stack:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), "socket")
        tcp, udp = (stack.enter_context(socket.socket(type=kind)) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM))
        unix = stack.enter_context(socket.socket(socket.AF_UNIX))
        for each, address in (tcp, ("127.0.0.1", 0)), (udp, ("127.0.0.1", 0)), (unix, path):
            each.bind(address)
            each.setblocking(False)
        tcp.listen(), unix.listen()

        def reached():
            names = set()
            for name, take in ("tcp", tcp.accept), ("udp", lambda: [udp.recv(9)]), ("unix", unix.accept):
                with contextlib.suppress(BlockingIOError):
                    getattr(take()[0], "close", int)()
                    names.add(name)
            return names

        yield f"TCP, UDP, UNIX = {tcp.getsockname()}, {udp.getsockname()}, {path!r}\n", reached


@pytest.mark.parametrize("overlay", [None, "kernel"])
@pytest.mark.parametrize(
    ("client", "send"),
    [
        ("urllib.request", "urllib.request.urlopen(urllib.request.Request(url, None, headers, method=method)).close()"),
        ("urllib3", "urllib3.request(method, url, headers=headers)"),
        ("httpx", "httpx.request(method, url, headers=headers)"),
        ("httpx", "asyncio.run(httpx.AsyncClient().request(method, url, headers=headers))"),
        ("aiohttp", "asyncio.run(through_aiohttp(method, headers))"),
    ],
    ids=["urllib", "urllib3", "httpx", "async httpx", "aiohttp"],
)
def test_only_reads_pass_unless_uploads_are_allowed(run, server, client, send):
    pytest.importorskip(client)
    address, methods = server
    source = f"""
    import asyncio, os, {client}
    url = "{address}/bucket/model.pt?signature=" + "s3cret"
    async def through_aiohttp(method, headers):
        async with aiohttp.request(method, url, headers=headers): pass
    print(os.environ.get("WANDB_MODE"))
    for method, headers in zip(["GET", "HEAD", "POST", "PUT", "GET"], [{{}}] * 4 + [{{"Upgrade": "other"}}]):
        try:
            {send}
        except RuntimeError:
            print("refused")
    """
    ran = run(source)
    assert (ran.out.split(), methods) == (["disabled", *["refused"] * 3], ["GET", "HEAD"])
    assert "--allow-uploads" in ran.err and "s3cret" not in ran.err
    assert run(source, "--allow-uploads").out == "None\n" and methods[2:] == ["GET", "HEAD", "POST", "PUT", "GET"]


def test_which_posts_are_questions():
    assert is_read("POST", "hub", "/api/datasets/some/name/paths-info/main")
    assert not is_read("POST", "hub", "/api/models/some/name/commit/paths-info/main")
    assert not is_read("PUT", "hub", "/latest/api/token")


OTHER_PROTOCOLS = """
import {module} as sockets, socket
def connected(family, kind, address):
    each = sockets.socket(family, kind)
    each.connect(address)
    return each
for attempt in (
    lambda: connected(socket.AF_INET, socket.SOCK_STREAM, TCP),
    lambda: connected(socket.AF_UNIX, socket.SOCK_STREAM, UNIX),
    lambda: connected(socket.AF_INET, socket.SOCK_DGRAM, UDP).send(b"loss"),
    lambda: sockets.socket(type=socket.SOCK_DGRAM).sendto(b"loss", UDP),
    lambda: sockets.socket(type=socket.SOCK_DGRAM).sendmsg([b"loss"], [], 0, UDP),
):
    try:
        attempt()
    except PermissionError:
        print("refused")
"""


@pytest.mark.parametrize(
    ("overlay", "module"), [(None, "socket"), ("kernel", "socket"), ("kernel", "_socket"), ("python", "_socket")]
)
def test_other_protocols_are_refused_in_python_and_in_native_code(run, services, module):
    names, reached = services
    source = names + OTHER_PROTOCOLS.format(module=module)
    ran = run(source)
    assert (ran.out, reached()) == ("refused\n" * 5, set()) and "--allow-uploads" in ran.err
    assert (run(source, "--allow-uploads").out, reached()) == ("", {"tcp", "udp", "unix"})


@everywhere
def test_the_run_talks_to_itself(run):
    source = """
    import http.server, multiprocessing, socket, threading, urllib.request
    class Echo(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(201)
            self.end_headers()
    own = http.server.HTTPServer(("127.0.0.1", 0), Echo)
    threading.Thread(target=own.handle_request).start()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    print(opener.open(f"http://127.0.0.1:{own.server_port}", b"").status)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
        listener.bind(f"\\0own {own.server_port}")
        listener.listen()
        print(client.connect_ex(listener.getsockname()))
    """
    ran = run(source)
    assert ran.out == "201\n0\n" and "Refused" not in ran.err


@guarded
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_program_has_the_network_only_if_it_is_named(run, server):
    address, methods = server
    Path("sync").write_text(f"#!/bin/sh\nexec curl -s -T train.py {address.replace('localhost', '127.0.0.1')}/x\n")
    Path("sync").chmod(0o755)
    source = "import os; os.system('nohup timeout 60 ./sync </dev/null')"
    assert "--allow-program curl" in run(source, "--allow-uploads").err and not methods
    for name in ("curl", "sync"):
        run(source, "--allow-program", name)
    assert methods == ["PUT", "PUT"]
