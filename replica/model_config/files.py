"""A model's files, from a folder or the hub. They are fetched by name: some mirrors cannot list."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from replica.errors import SetupError

_HUB_TIMEOUT_S = 10
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_LEGACY_TOKENIZER_FILES = "tokenizer.model", "vocab.json", "merges.txt"


class ModelFiles:
    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model, self.revision = model, revision
        self.is_local = Path(model).expanduser().is_dir()
        if self.is_local:
            self.folder = Path(model).expanduser().absolute()
            if not (self.folder / "config.json").is_file():
                raise SetupError(f"the folder {model!r} has no config.json")
        else:
            self.folder = self._find_snapshot()
            self.revision = self.folder.name  # pin the commit for all later downloads

    def find(self, name: str) -> Path | None:
        """Return a file, downloaded if need be, or None if the model has none of that name."""
        path = self.folder / name
        if not path.is_file() and not self.is_local and self._hub_error is None:
            try:
                hf_hub_download(self.model, name, revision=self.revision)
            except Exception as error:
                if _http_status(error) != 404:
                    raise SetupError(f"could not download {name}: {_first_line(error)}") from error
        return path if path.is_file() else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Return a file's object, or an empty one if there is no such file."""
        path = self.find(name)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise SetupError(f"{name} of {self.model!r} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise SetupError(f"{name} of {self.model!r} does not hold a JSON object")
        return content

    def tokenizer(self) -> list[Path]:
        """Return the tokenizer's files, which may be none."""
        main = [self.find("tokenizer.json")]
        if not any(main):
            main = [self.find(name) for name in _LEGACY_TOKENIZER_FILES]
        extras = [self.find(name) for name in _TOKENIZER_EXTRAS] if any(main) else []
        return [path for path in main + extras if path]

    def weights(self) -> list[Path]:
        if not (self.folder / _INDEX).is_file() and (unsharded := self.find(_WEIGHTS)):
            return [unsharded]
        names = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values())) or [_WEIGHTS]
        for name in names:
            if self.find(name) is None:
                offline = not self.is_local and self._hub_error is not None
                reason = "is not cached, and the hub cannot be reached" if offline else "is missing"
                raise SetupError(f"{name} of {self.model!r} {reason} (weights must be safetensors)")
        return [self.folder / name for name in names]

    @cached_property
    def _hub_error(self) -> Exception | None:
        """Why the hub cannot serve this model, or None if it can.

        Checked once, so that a hub that is down costs one timeout and not one for each file.
        """
        try:
            url = hf_hub_url(self.model, "config.json", revision=self.revision)
            get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_S)
        except Exception as error:
            return error
        return None

    def _find_snapshot(self) -> Path:
        offline = self._hub_error is not None
        try:
            path = hf_hub_download(
                self.model, "config.json", revision=self.revision, local_files_only=offline
            )
        except (OSError, ValueError) as error:
            raise SetupError(self._error_message(self._hub_error or error)) from error
        return Path(path).parent

    def _error_message(self, error: Exception) -> str:
        name = repr(self.model)
        if isinstance(error, errors.HFValidationError):
            return f"the model {name} is neither a folder nor a hub name"
        if isinstance(error, errors.GatedRepoError):
            return f"the model {name} is gated: accept its terms on the hub, then set HF_TOKEN"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the model {name} has no revision {self.revision!r}"
        if _http_status(error) in (401, 403, 404):
            return f"the model {name} was not found on the hub (a private one needs HF_TOKEN)"
        return (
            f"the model {name} is not cached, and the hub cannot be reached: {_first_line(error)}"
        )


def _http_status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. A mirror's 404 comes wrapped in another error."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return None if error is None else error.response.status_code


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
