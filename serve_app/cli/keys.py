"""`warmroute keys new`: makes a tenant's key."""

import secrets
import sys

import yaml

from replica.errors import SetupError
from serve_app.http.auth import key_digest
from serve_app.tenants.entries import check_tenant_name


def print_new_key(name: str) -> None:
    """Only the entry goes to stdout, so that it can be appended to the file without the key."""
    try:
        name = check_tenant_name(name)
    except ValueError as error:
        raise SetupError(f"NAME: {error}") from None
    key = f"sk-wr-{secrets.token_hex(24)}"
    print(f"The key, which is shown only now and stored nowhere:\n{key}", file=sys.stderr)
    print("Add this entry to the tenants file:", file=sys.stderr, flush=True)
    entry = {"name": name, "key_sha256": key_digest(key).hex()}
    print()  # the file may not end in a newline
    print(yaml.safe_dump([entry], sort_keys=False, allow_unicode=True), end="")
