"""A Ray Serve config file, as `--config` takes it: checked before Ray starts, then deployed."""

import io
import tempfile
from contextlib import redirect_stdout
from typing import Any

import yaml
from pydantic import ValidationError

from replica.errors import SetupError
from serve_app.config import SETTING_NAMES, first_problem, refuse_unknown
from serve_app.launcher import use_quiet_environment
from serve_app.yaml_file import read_yaml

_IMPORT_PATHS = [f"serve_app{module}{dot}build_app" for module in ("", ".app") for dot in ":."]
_NONE_OURS = "no application has the import_path serve_app:build_app"


class ServeConfig:
    """The file may have other applications. `args` are those of the first that is ours."""

    def __init__(self, content: dict[str, Any]) -> None:
        use_quiet_environment()
        from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

        # Serve ignores unknown keys, so a misspelt `host` would open the port on all interfaces.
        refuse_unknown(content, [*ServeDeploySchema.model_fields], "key")
        applications = content.get("applications")
        for application in applications if isinstance(applications, list) else ():
            if isinstance(application, dict):
                refuse_unknown(application, [*ServeApplicationSchema.model_fields], "key")
        if isinstance(http := content.get("http_options"), dict):
            refuse_unknown(http, [*HTTPOptionsSchema.model_fields], "key")
        try:
            schema = ServeDeploySchema.model_validate(content)
        except ValidationError as invalid:
            raise SetupError(first_problem(invalid)) from None

        ours = [n for n, app in enumerate(schema.applications) if app.import_path in _IMPORT_PATHS]
        if not ours:
            raise SetupError(_NONE_OURS)
        for index in ours:
            refuse_unknown(schema.applications[index].args, SETTING_NAMES)
        self._content, self._index = content, ours[0]
        first = schema.applications[self._index]
        self.args: dict[str, Any] = dict(first.args)
        self.route_prefix = (first.route_prefix or "/").rstrip("/")
        self.host, self.port = schema.http_options.host, schema.http_options.port
        # The keys that only Serve can act on. They may change where the model is found, the API
        # key, or how the server is reached.
        serve_only = {
            "runtime_env": first.runtime_env,
            "ssl_certfile": schema.http_options.ssl_certfile,
            "root_path": schema.http_options.root_path,
        }
        self.serve_only_keys = [name for name, value in serve_only.items() if value]

    @staticmethod
    def describes(content: dict[str, Any]) -> bool:
        """Whether a file is a Serve config, and not a flat list of settings."""
        return "applications" in content or "http_options" in content

    def update(self, args: dict[str, Any], host: str, port: int) -> None:
        """The keys are left out, because Serve would log them. They go by the environment."""
        content = self._content
        content["applications"][self._index]["args"] = {
            name: value for name, value in args.items() if name not in ("api_key", "metrics_key")
        }
        content["http_options"] = content.get("http_options", {}) | {"host": host, "port": port}

    def deploy(self) -> None:
        """Submit it to the running cluster with `serve run`, which does not wait for it."""
        from ray.serve.scripts import run

        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            yaml.safe_dump(self._content, file)
            file.flush()
            with redirect_stdout(io.StringIO()):
                run.main([file.name, "--non-blocking"], standalone_mode=False)


def read_settings(path: str) -> dict[str, Any]:
    """The settings in either kind of `--config` file, unchecked. It does not import Ray."""
    content = read_yaml(path)
    if isinstance(content, dict) and ServeConfig.describes(content):
        listed = content.get("applications")
        ours = [
            application.get("args") or {}
            for application in (listed if isinstance(listed, list) else ())
            if isinstance(application, dict) and application.get("import_path") in _IMPORT_PATHS
        ]
        if not ours:
            raise SetupError(f"{path}: {_NONE_OURS}")
        content = ours[0]
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold settings, as lines of `name: value`")
    return {str(name).replace("-", "_"): value for name, value in content.items()}
