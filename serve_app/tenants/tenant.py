"""Who a request is from."""

from typing import NamedTuple

from replica.protocol.requests import NO_TENANT, TenantShare


class Limits(NamedTuple):
    """A tenant's own, over all gateways and models. None is no limit."""

    tokens_per_minute: int | None = None  # uncached prompt tokens, and generated ones
    max_concurrent: int | None = None


class Tenant(NamedTuple):
    name: str = ""  # in metrics and logs. It is empty only on a server with no tenants.
    share: TenantShare = NO_TENANT
    group: str = ""  # of its cache namespace
    limits: Limits = Limits()
    models: frozenset[str] | None = None  # None: all


ANYONE = Tenant()
OPERATOR = Tenant("operator")  # whoever has `api_key`, beside tenants
