"""A gateway's copy of the tenants file, which it reads again whenever that changes."""

import asyncio
from collections.abc import Callable, Collection, Container
from contextlib import suppress

from replica.errors import SetupError
from replica.logger import logger
from serve_app.http.errors import log_unexpected
from serve_app.observability.aggregator_client import AggregatorClient, AggregatorUnreachable
from serve_app.tenants.entries import TenantsByKey, parse_tenants, read_file
from serve_app.tenants.tenant import Tenant

_POLL_S = 1.0


class TenantDirectory:
    """It compares contents, which also sees an editor's rename and a ConfigMap's swap of links."""

    def __init__(
        self,
        path: str,
        aggregator: AggregatorClient,
        on_load: Callable[[Collection[Tenant]], None],
    ) -> None:
        self.by_key: TenantsByKey | None = None  # None until it has had a good file
        self.problem: str | None = None  # why the file as it is now is not in force
        self._path, self._aggregator, self._on_load = path, aggregator, on_load
        self.own_keys: Container[bytes | None] = ()  # the server's, which no tenant may have
        self._raw: bytes | None = None  # as last read

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                await self.refresh()
            except Exception as error:
                log_unexpected(error)

    async def refresh(self) -> None:
        tenants = None
        try:
            tenants = await asyncio.to_thread(self._read_if_changed)
        except SetupError as error:
            if self.problem != str(error):
                logger.error(
                    f"tenants event=refused, so the last good file stays in force: {error}"
                )
            self.problem = str(error)
        if tenants is not None:
            self.problem = None
            self._take(tenants)
        # A gateway that starts while the file is broken gets the last good one from the others.
        if tenants is not None or self.by_key is None:
            with suppress(AggregatorUnreachable):
                shared = await self._aggregator.call("share_tenants", tenants)
                if self.by_key is None and shared is not None:
                    self._take(shared)

    def _read_if_changed(self) -> TenantsByKey | None:
        before, self._raw = self._raw, None
        self._raw = read_file(self._path)
        return None if self._raw == before else parse_tenants(self._raw, self._path, self.own_keys)

    def _take(self, tenants: TenantsByKey) -> None:
        self.by_key, distinct = tenants, set(tenants.values())
        logger.info(f"tenants event=loaded tenants={len(distinct)} keys={len(tenants)}")
        self._on_load(distinct)
