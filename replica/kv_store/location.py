"""Checks the `kv_store` setting. It does not import obstore."""

import os
import re
from pathlib import Path

from replica.errors import SetupError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):/")
_S3_URL = re.compile(r"s3://([A-Za-z0-9][\w.-]*)((?:/(?!\.\.?(?:/|$))[\w.=+-]+)*)/?", re.ASCII)
# Each is a way to sign in. With none, obstore would ask the cloud's metadata address unbidden.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_METADATA_ENDPOINT",),
)
# obstore accepts any value for these, and then panics at each call if it cannot be sent.
_WORD = r"[!-~]*", "be ASCII, with no space or line break"
_URL = r"https?://(?!/)[!-~]+", "be a URL that starts with http:// or https://"
_VARIABLES = {
    "AWS_ACCESS_KEY_ID": _WORD,
    "AWS_SESSION_TOKEN": _WORD,
    "AWS_REGION": _WORD,
    "AWS_ENDPOINT_URL": _URL,
}


def parse_bucket(location: str) -> tuple[str, str] | None:
    """The bucket and the prefix of an s3:// URL, or None for a folder.

    An error never quotes a URL, which may hold a password.
    """
    if "\0" in location or not location.strip():
        raise SetupError("kv_store must be a folder or an s3:// URL")
    if not (scheme := _SCHEME.match(location)):
        return None
    if scheme[1] != "s3":
        raise SetupError(f"kv_store must be a folder or an s3:// URL, and not a {scheme[1]}:// URL")
    if not (url := _S3_URL.fullmatch(location)):
        raise SetupError(
            "kv_store must be like s3://bucket or s3://bucket/prefix, in letters, digits and "
            "._-=+ only. Keys and the endpoint go in the AWS_* variables."
        )
    return url[1], url[2].lstrip("/")


def resolve_location(location: str) -> str:
    """The location in a form that means the same in any process."""
    if parse_bucket(location):
        return location
    folder = Path(os.path.abspath(os.path.expanduser(location)))
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        raise SetupError(f"kv_store must be a folder, but {str(existing)!r} is a file")
    return str(folder)


def check_credentials(location: str) -> None:
    """Refuse a bucket if this process has nothing to sign in with, or a malformed variable."""
    if not parse_bucket(location):
        return
    if not any(all(map(os.getenv, way)) for way in _CREDENTIALS):
        raise SetupError(
            "kv_store is an s3:// URL, so set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or a role's variables"
        )
    for name, (pattern, rule) in _VARIABLES.items():
        if name in os.environ and not re.fullmatch(pattern, os.environ[name]):
            raise SetupError(f"for kv_store, {name} must {rule}")
