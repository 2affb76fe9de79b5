"""One namespace of one cluster. The official client finds the credentials and makes connections."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from ..base import NoAnswerError, RefusedError

try:
    import urllib3
    import websocket
    import yaml
    from kubernetes.client import Configuration, rest
    from kubernetes.config import ConfigException, incluster_config, kube_config
    from kubernetes.stream import ws_client
except ImportError:
    raise RefusedError(
        "Kubernetes needs its client library. Install jupyter-preempt[kubernetes]."
    ) from None

Json = dict[str, Any]
_ACCOUNT = Path(incluster_config.SERVICE_TOKEN_FILENAME).parent
_GROUPS = {"jobs": "apis/batch/v1"}
_TRIES = 6
_known: dict[object, Api] = {}
logging.getLogger("websocket").addHandler(logging.NullHandler())


class ApiError(RefusedError):
    """The API server has refused a request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes says: {message.rstrip('.')}.")
        self.status = status


def _kubeconfig(environment: Mapping[str, str]) -> str:
    home = environment.get("HOME", os.path.expanduser("~"))
    return environment.get("KUBECONFIG") or os.path.join(home, ".kube", "config")


def _loader(context: str | None, environment: Mapping[str, str]) -> Any:
    """None where there is no kubeconfig."""
    paths = _kubeconfig(environment)
    try:
        merged = kube_config.KubeConfigMerger(paths)
        if merged.config is None:
            return None
        # kubectl takes the first file's current context, and this client the last one's.
        named = (merged.config_files[path].get("current-context") for path in merged.paths)
        for user in merged.config.value["users"]:
            # The supervisor may have been started from another shell than the job's.
            if plugin := (user.value.get("user") or {}).get("exec"):
                own = [{"name": name, "value": value} for name, value in environment.items()]
                plugin["env"] = [*own, *(plugin.get("env") or ())]
        context = context or next(filter(None, named), None)
        return kube_config.KubeConfigLoader(merged.config, context, config_base_path=None)
    except (ConfigException, yaml.YAMLError, OSError, AttributeError, KeyError, TypeError) as error:
        said = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else str(error)
        raise RefusedError(
            f"Cannot use {f'the context `{context}` of ' if context else ''}{paths}: "
            f"{said.rstrip('.')}. `kubectl config get-contexts` shows what it has."
        ) from None


def locate(
    context: str | None, namespace: str | None, environment: Mapping[str, str]
) -> tuple[str | None, str]:
    """The context and the namespace, with the defaults filled in.

    No context stands for the pod's own service account.
    """
    if loader := _loader(context, environment):
        found = loader.current_context
        return found["name"], namespace or found["context"].get("namespace") or "default"
    if not context and "KUBERNETES_SERVICE_HOST" in environment:
        with contextlib.suppress(OSError):
            own = (_ACCOUNT / "namespace").read_text().strip()
            return None, namespace or own
        raise RefusedError(
            "This pod has no service account token. Ask the hub's administrator to set "
            "KubeSpawner's `service_account`, or point KUBECONFIG at credentials of your own."
        )
    raise RefusedError(
        f"There is no kubeconfig at {_kubeconfig(environment)}. Set KUBECONFIG, or log in to the "
        "cluster so that `kubectl get pods` works."
    )


class Api:
    """Makes requests within one namespace."""

    @classmethod
    def of(cls, context: str | None, namespace: str, environment: Mapping[str, str]) -> Api:
        """The instance that all jobs with these credentials share."""
        key = context, namespace, _kubeconfig(environment), environment.get("AWS_PROFILE")
        return _known.setdefault(key, cls(context, namespace, environment))

    def __init__(self, context: str | None, namespace: str, environment: Mapping[str, str]) -> None:
        self.namespace = namespace
        self.name = f"the Kubernetes cluster {context}" if context else "the Kubernetes cluster"
        self._context = context
        self._environment = dict(environment)
        self._lock = threading.Lock()
        self._client: tuple[Any, Any] | None = None

    def _credentials(self) -> tuple[Any, Any, dict[str, str]]:
        with self._lock:
            try:
                if not self._client:
                    configuration = self._configure()
                    self._client = configuration, rest.RESTClientObject(configuration).pool_manager
                configuration, pool = self._client
                settings = configuration.auth_settings().values()  # It renews a token that is due.
            except (ConfigException, OSError, RefusedError) as error:
                raise NoAnswerError(f"Cannot log in to {self.name}: {error}") from None
            return configuration, pool, {found["key"]: found["value"] for found in settings}

    def _configure(self) -> Any:
        configuration = Configuration()
        configuration.connection_pool_maxsize = 32
        if self._context is None:
            files = str(_ACCOUNT / "token"), str(_ACCOUNT / "ca.crt")
            loader = incluster_config.InClusterConfigLoader(*files, environ=self._environment)
        elif not (loader := _loader(self._context, self._environment)):
            raise RefusedError(f"{_kubeconfig(self._environment)} has gone.")
        loader.load_and_set(configuration)
        return configuration

    def path(self, kind: str, name: str = "") -> str:
        group = _GROUPS.get(kind, "api/v1")
        return f"/{group}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")

    def _before_another_try(self, tries: int, status: int, text: str, headers: Any) -> None:
        """Returns only if the request is worth repeating."""
        message = text.strip()[:500] or f"status {status}"
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = json.loads(text)["message"]
        # The client goes on with no credentials when an exec plugin fails.
        if status == 401 or (status == 403 and '"system:anonymous"' in message):
            self._client = None  # They are read afresh, and a plugin is run again.
            if tries == 1:
                return
            raise NoAnswerError(
                f"{self.name[0].upper()}{self.name[1:]} does not accept your credentials. Log in "
                "again, so that `kubectl get pods` works."
            )
        if status == 429 and tries < _TRIES:
            wait = str((headers or {}).get("retry-after", ""))
            time.sleep(min(int(wait), 30) if wait.isdecimal() else 2 ** (tries - 2))
            return
        if status in (408, 429) or status >= 500:
            raise NoAnswerError(f"No answer from {self.name}: {message.rstrip('.')}.")
        raise ApiError(status, message)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, websocket.WebSocketException, OSError) as error:
            while (
                error.__cause__ or error.__context__
            ):  # The innermost has no addresses of objects.
                error = error.__cause__ or error.__context__  # type: ignore[assignment]
            said = getattr(error, "strerror", None) or error
            raise NoAnswerError(f"Cannot reach {self.name}: {said}.") from None

    def _send(self, method: str, path: str, body: Json | None, wait: float, query: Json) -> Any:
        tries = 0
        while tries := tries + 1:
            configuration, pool, headers = self._credentials()
            headers.update({"User-Agent": "jupyter-preempt", "Content-Type": "application/json"})
            response = pool.request(
                method,
                f"{configuration.host}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body).encode(),
                headers=headers,
                timeout=urllib3.Timeout(connect=10, read=wait),
                retries=urllib3.Retry(1, connect=0, redirect=0, respect_retry_after_header=False),
                preload_content=False,
            )
            if response.status < 300:
                return response
            text = response.read().decode(errors="replace")
            self._before_another_try(tries, response.status, text, response.headers)

    def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        warnings: list[str] | None = None,
        **query: Any,
    ) -> Json:
        with self._connected():
            response = self._send(method, path, body, 60, query)
            data = response.read()
        if warnings is not None:
            said = response.headers.getlist("Warning")
            warnings += [text.partition('"')[2][:-1].replace('\\"', '"') for text in said]
        try:
            return dict(json.loads(data))
        except ValueError:
            raise NoAnswerError(f"What answers for {self.name} is not Kubernetes.") from None

    def get(self, kind: str, name: str) -> Json | None:
        with ignoring(404):
            return self.call("GET", self.path(kind, name))
        return None

    def find(self, kind: str, **query: Any) -> list[Json]:
        return self.call("GET", self.path(kind), **query)["items"] or []

    def create(self, manifest: Json, **options: Any) -> Json:
        return self.call("POST", self.path(f"{manifest['kind'].lower()}s"), manifest, **options)

    def delete(self, kind: str, name: str, **options: Any) -> None:
        """Delete an object, with all that it owns."""
        with ignoring(404):
            self.call(
                "DELETE", self.path(kind, name), {"propagationPolicy": "Background", **options}
            )

    def watch(self, kind: str, seconds: int, **query: Any) -> Iterator[Json]:
        """Connects at once. The server ends it after about that long."""
        query.update(watch="true", allowWatchBookmarks="true", timeoutSeconds=seconds)
        with self._connected():
            response = self._send("GET", self.path(kind), None, seconds + 15, query)

        def changes() -> Iterator[Json]:
            with self._connected(), contextlib.closing(response):
                yield from (json.loads(line) for line in response if line.endswith(b"\n"))

        return changes()

    def socket(self, path: str, protocol: str, **query: Any) -> Any:
        tries = 0
        with self._connected():
            while tries := tries + 1:
                configuration, _, headers = self._credentials()
                url = f"ws{configuration.host.removeprefix('http')}{path}?{urlencode(query, True)}"
                headers["sec-websocket-protocol"] = protocol
                websocket.setdefaulttimeout(30)  # The client gives no other way to limit the wait.
                try:
                    return ws_client.create_websocket(configuration, url, headers)
                except websocket.WebSocketBadStatusException as error:
                    text = (error.resp_body or b"").decode(errors="replace")
                    self._before_another_try(tries, error.status_code, text, error.resp_headers)


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Suppress the API server's refusals that have these HTTP statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise
