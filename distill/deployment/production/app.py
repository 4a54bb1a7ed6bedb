"""The HTTP interface of `serve`: routes, authentication and limits."""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.types import Receive, Scope, Send

from distill.deployment.production.batcher import Batcher
from shards.errors import UserError

UPLOAD_TIMEOUT_SECONDS = 30
DISCARD_TIMEOUT_SECONDS = 5
MAX_PARAMETER_LENGTH = 1000
BYTES_PER_MEGABYTE = 1_000_000
IS_BODY_READ = "distill.is_body_read"  # a key of the ASGI scope


@dataclass(frozen=True)
class Limits:
    max_body_megabytes: float
    max_queue_size: int


class RejectionResponse(JSONResponse):
    """Is sent at once, and then discards the body. Closing earlier would reset a client that is still uploading."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(DISCARD_TIMEOUT_SECONDS):
                while not scope.get(IS_BODY_READ) and (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


class Endpoints:
    def __init__(self, batcher: Batcher, limits: Limits, token: str | None) -> None:
        self.batcher, self.metrics, self.limits, self.token = batcher, batcher.metrics, limits, token
        self._pending_count = 0
        self.metrics.pending_requests.set_function(lambda: self._pending_count)

    async def predict_image(self, request: Request) -> Response:
        try:
            self._require_authorization(request)
            self._check_request(request)
            response = await self._score_request(request)
        except HTTPException as error:
            response = await create_error_response(request, error)
        self.metrics.requests.labels(response.status_code).inc()
        return response

    async def get_health(self, request: Request) -> Response:
        """Without the token, the response has only the status."""
        batcher, detector = self.batcher, self.batcher.row_builder.detector
        failure = batcher.recent_failure
        content: dict[str, object] = {"status": "failing" if failure else "ok"}
        if self._has_token(request):
            content |= {
                "model_id": detector.model_id,
                "calibration_id": detector.calibration_id,
                "categories": list(detector.metadata.calibration.by_category),
                "is_drifting": batcher.row_builder.drift_monitor.is_drifting,
                "error": failure,
                "reload_error": batcher.reloader.error,
            }
        return JSONResponse(content, HTTPStatus.SERVICE_UNAVAILABLE if failure else HTTPStatus.OK)

    async def get_metrics(self, request: Request) -> Response:
        self._require_authorization(request)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self.metrics.registry), media_type=content_type)

    def _has_token(self, request: Request) -> bool:
        if self.token is None:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(token.strip().encode(), self.token.encode())

    def _require_authorization(self, request: Request) -> None:
        if not self._has_token(request):
            message = "The header 'Authorization: Bearer TOKEN' is missing, or has another token."
            raise HTTPException(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})
        if self.token is None and "origin" in request.headers:  # any page in a local browser can reach loopback
            raise HTTPException(HTTPStatus.FORBIDDEN, "A request from a web page requires a server with a token.")

    def _check_request(self, request: Request) -> None:
        """Raise `HTTPException` before the body is read."""
        for name, value in request.query_params.items():
            if name not in ("name", "category") or len(value) > MAX_PARAMETER_LENGTH:
                message = f"The query parameters are name and category, of up to {MAX_PARAMETER_LENGTH} characters."
                raise HTTPException(HTTPStatus.BAD_REQUEST, message)
        if request.headers.get("content-type", "").startswith("multipart/"):
            message = "Send the image file itself as the body, as with curl --data-binary @FILE."
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        self._check_body_size(int(request.headers.get("content-length", 0)))
        if self._pending_count >= self.limits.max_queue_size:
            message = f"The queue is at its limit of {self.limits.max_queue_size} requests (--max-queue)."
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"})

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self.limits.max_body_megabytes * BYTES_PER_MEGABYTE:
            message = f"The body exceeds the limit of {self.limits.max_body_megabytes:g} MB (--max-body-mb)."
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)

    async def _score_request(self, request: Request) -> Response:
        started_at = time.perf_counter()
        self._pending_count += 1  # includes uploads, so that the queue's limit bounds their memory too
        try:
            name, category = request.query_params.get("name", ""), request.query_params.get("category")
            content = await asyncio.wrap_future(self.batcher.submit(await self._read_body(request), name, category))
        except UserError as error:
            return JSONResponse({"verdict": "error", "error": str(error)}, HTTPStatus.INTERNAL_SERVER_ERROR)
        finally:
            self._pending_count -= 1
        if content["verdict"] == "error":
            return JSONResponse(content, HTTPStatus.UNPROCESSABLE_CONTENT)
        self.metrics.latency.observe(time.perf_counter() - started_at)
        return JSONResponse(content)

    async def _read_body(self, request: Request) -> bytes:
        body = bytearray()
        with suppress(TimeoutError):
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                while (message := await request.receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    request.scope[IS_BODY_READ] = not message.get("more_body")
                    self._check_body_size(len(body))  # a chunked request has no Content-Length
                    if request.scope[IS_BODY_READ]:
                        return bytes(body)
        cause = f"The body was not complete within {UPLOAD_TIMEOUT_SECONDS} seconds."
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, cause, {"Connection": "close"})


async def create_error_response(request: Request, error: StarletteHTTPException) -> Response:
    return RejectionResponse({"verdict": "error", "error": error.detail}, error.status_code, error.headers)


def create_app(batcher: Batcher, limits: Limits, token: str | None) -> FastAPI:
    endpoints = Endpoints(batcher, limits, token)
    # Without the schema there are no documentation pages, which would load scripts from a CDN.
    app = FastAPI(openapi_url=None, exception_handlers={StarletteHTTPException: create_error_response})
    app.add_api_route("/predict", endpoints.predict_image, methods=["POST"])
    app.add_api_route("/health", endpoints.get_health, methods=["GET", "HEAD"])
    app.add_api_route("/metrics", endpoints.get_metrics)
    return app
