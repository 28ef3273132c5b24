"""`--standalone`: the gateway and an engine for each model in this process, with no Ray."""

import asyncio
import math
import secrets
import signal
import socket
import uuid
from collections.abc import Callable, Sequence
from types import FrameType

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replica.errors import SetupError
from replica.executor.process import WorkerProcess
from replica.heap import settle_heap
from replica.model_config.spec import ModelSpec
from serve_app.api.renderer import Renderer
from serve_app.client.in_process import ExtraInProcessClient, InProcessClient
from serve_app.http.app import Gateway
from serve_app.http.auth import KeyDigests
from serve_app.models.renderers import make_renderers
from serve_app.models.served_model import ModelBackend
from serve_app.models.sharing import ExtraModel
from serve_app.observability.aggregator_client import InProcessAggregator

_KEEP_ALIVE_S = 90  # as Serve's proxy. uvicorn's own 5 s is shorter than clients keep connections.
_POLL_S = 0.1  # for a signal


async def serve_standalone(
    spec: ModelSpec,
    worker: WorkerProcess,
    keys: KeyDigests,
    host: str,
    port: int,
    on_ready: Callable[[Renderer], None],
    extras: Sequence[ExtraModel] = (),
) -> None:
    """Serve until a signal to stop. `worker` is spawned, and has yet to load the model.

    `on_ready` is called on another thread, so it may send the server requests.
    """
    gpu, clients = asyncio.Lock(), {spec.name: InProcessClient(spec)}
    clients |= {e.name: ExtraInProcessClient(e, gpu) for e in extras if isinstance(e, ModelSpec)}
    try:
        # The extra models load only after this, so the main one has the first claim on memory.
        (renderers, unavailable), _ = await asyncio.gather(
            asyncio.to_thread(make_renderers, spec, extras), clients[spec.name].start(worker)
        )
        for name in clients.keys() - {renderer.spec.name for renderer in renderers}:
            await clients.pop(name).close()
        backends = [ModelBackend(r, clients[r.spec.name], InProcessAggregator()) for r in renderers]
        gateway = Gateway(secrets.token_hex(4), backends, unavailable)
        settle_heap()
        config = uvicorn.Config(
            _RequestIds(gateway.app(keys)),
            host=host,
            port=port,
            log_level="critical",  # RequestLog has its own lines, which hold no user's text
            access_log=False,
            http="h11",  # see proxy_setup.py
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(spec.settings.shutdown_timeout_s) + 1,
        )
        await _Server(config, gateway, [*clients.values()], lambda: on_ready(renderers[0])).serve()
    finally:
        for client in clients.values():
            await client.close()


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        gateway: Gateway,
        clients: Sequence[InProcessClient],
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._gateway, self._clients, self._on_ready = gateway, clients, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # uvicorn handles the other two
            signal.signal(signal.SIGHUP, self.handle_exit)
        try:
            await super().startup(sockets)
        except SystemExit:  # the port was free before the model was loaded
            address = f"{self.config.host}, port {self.config.port}"
            raise SetupError(f"cannot listen on {address}: it has just been taken") from None
        extra = [client for client in self._clients if isinstance(client, ExtraInProcessClient)]
        while any(client.is_starting for client in extra) and not self.should_exit:
            await self.on_tick(0)  # which keeps the Date header current
            await asyncio.sleep(_POLL_S)
        if not self.should_exit:
            await asyncio.to_thread(self._on_ready)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(self._gateway.drain())
        await super().shutdown(sockets)
        draining.cancel()
        saving = asyncio.gather(*(client.save_to_store() for client in self._clients))
        while not (saving.done() or self.force_exit):
            await asyncio.wait([saving], timeout=_POLL_S)
        saving.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal stops it at once. uvicorn would want that to be SIGINT."""
        if self.should_exit:
            self.force_exit = True
            for connection in list(self.server_state.connections):  # or Python 3.12 waits for them
                connection.loop.call_soon_threadsafe(connection.transport.abort)
        super().handle_exit(sig, frame)


class _RequestIds:
    """Gives each request and its reply an `x-request-id`, as Serve's proxy does in a fleet."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id")
        header = b"x-request-id", (given or str(uuid.uuid4())).encode("latin-1")
        scope["headers"] = [header, *scope["headers"]]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], header]
            await send(message)

        await self._app(scope, receive, send_with_id)
