"""`distill serve`: an HTTP server for a run or an export."""

import ipaddress
import os
import re
import socket
from pathlib import Path

import uvicorn

from distill.deployment.production.app import Limits, create_app
from distill.deployment.production.batcher import Batcher
from distill.deployment.production.log import check_log_directory, open_log, open_log_directory
from distill.deployment.production.reloader import ModelReloader, describe_model
from distill.signals import StopRequest
from shards.errors import UserError
from shards.files import read_text

TOKEN_VARIABLE = "DISTILL_TOKEN"
MIN_TOKEN_LENGTH = 16
KEEP_ALIVE_SECONDS = 3600  # a PLC keeps its connection between parts


def read_token(token_file: Path | None) -> str | None:
    """Return the token in `token_file`, or else in the environment. An argument would show in the process list."""
    text = read_text(token_file) if token_file else os.environ.get(TOKEN_VARIABLE)
    if text is None:
        return None
    if not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", token := text.strip()):
        raise UserError(
            f"{token_file or TOKEN_VARIABLE}: a token is {MIN_TOKEN_LENGTH} or more printable ASCII characters without "
            "whitespace. `openssl rand -hex 16` generates one."
        )
    return token


def resolve_host(host: str) -> tuple[socket.AddressFamily, str]:
    """Return the family and the address of `host`, preferring IPv4."""
    try:
        candidates = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise UserError(f"--host '{host}' is not an IP address or a known host name.") from None
    return min((family, str(address[0])) for family, *_, address in candidates)


def create_listener(family: socket.AddressFamily, address: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen on {address}, port {port}: {cause}. Change --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does so only for the sockets it creates
    return listener


def serve_model(
    model: Path,
    host: str,
    port: int,
    output_directory: Path | None,
    log_format: str,
    category: str | None,
    token_file: Path | None,
    limits: Limits,
) -> None:
    """Run until SIGINT or SIGTERM, and then answer the requests that were accepted."""
    token = read_token(token_file)
    family, address = resolve_host(host)
    if token is None and not ipaddress.ip_address(address).is_loopback:
        raise UserError(
            f"--host {host} is reachable from other machines, so it requires a token. "
            f"Set {TOKEN_VARIABLE}, or give --token-file."
        )
    if output_directory is not None:
        check_log_directory(output_directory, "serve")
    reloader = ModelReloader(model, category)
    with create_listener(family, address, port) as listener:
        port = listener.getsockname()[1]
        directory = output_directory or Path("runs", f"serve-{port}")
        with open_log_directory(directory, "serve", log_format):
            batcher = Batcher(reloader, open_log(directory, log_format))
            batcher.log.append([])  # an unwritable log fails now, not at the first request
            app = create_app(batcher, limits, token)
            config = uvicorn.Config(app, log_level="error", access_log=False, timeout_keep_alive=KEEP_ALIVE_SECONDS)
            url_host = f"[{address}]" if family == socket.AF_INET6 else address
            print(*describe_model(reloader.detector, category), batcher.row_builder.drift_monitor.describe(), sep="\n")
            print(f"Limits: {limits.max_body_megabytes:g} MB for a body, {limits.max_queue_size} pending requests.")
            print(f"Listening on http://{url_host}:{port} Log: {batcher.log.path}", flush=True)
            # Uvicorn raises the signal again after its shutdown, which must not kill the process.
            with batcher.run_threads(), StopRequest().handle_signals("SIGINT", "SIGTERM"):
                uvicorn.Server(config).run([listener])
