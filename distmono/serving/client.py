"""A client of the HTTP service. It needs neither torch nor Ray."""

import http.client
import json
import os
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

import numpy as np

from distmono.core.errors import ConvergenceWarning, InputError
from distmono.files import bodies
from distmono.files.formats.headings import places_of


class Client:
    """Calls `distmono serve`. Threads may share one.

    Args:
        token: By default, `DISTMONO_TOKEN` from the environment.
        timeout: Seconds to wait for an answer, and to keep trying an overloaded service.

    A request that the service refuses raises `InputError`; any other failure an `OSError`.
    """

    def __init__(
        self, url: str = "http://127.0.0.1:8000", token: str | None = None, timeout: float = 90
    ) -> None:
        self._url, self._timeout = _address(url), timeout
        token = token or os.environ.get("DISTMONO_TOKEN")
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._idle: list[http.client.HTTPConnection] = []
        self._lock = threading.Lock()

    def predict(
        self, x: Any, *, field: bool = True, steps: int | None = None
    ) -> dict[str, np.ndarray]:
        """Return `y`, `leaf`, `unfamiliar` and, if the model has bounds, `error` for each sample.

        A model of several inputs, or of named parameters, takes a mapping, in which a lone number
        counts for every sample. If `field` is false, a family's `outputs` take the place of `y`.
        With `steps`, a time stepper is rolled out.
        """
        named = self._by_name(x)
        given = {"x": x} if named is None else named
        arrays = {name: _array(value, name) for name, value in given.items()}
        counts = {len(array) for array in arrays.values() if array.ndim}
        if len(counts) > 1 or not (counts or named):
            shapes = ", ".join(f"{name} has shape {a.shape}" for name, a in arrays.items())
            raise InputError(
                f"each input needs a first axis that counts the same samples; {shapes}"
            )
        samples = max(counts, default=1)
        arrays = {name: a if a.ndim else np.full(samples, a) for name, a in arrays.items()}
        options = {} if field else {"field": np.array(False)}
        if steps is not None:
            options["steps"] = _array(steps, "steps")
        return self._post("/v1/predict", _with_options(arrays, options), bodies.ARROW)

    def solve(self, *, parameters: Any = None, **fields: Any) -> dict[str, np.ndarray]:
        """Solve for fields such as `a` and `f`, and return `u`, `status`, `residual` and `steps`.

        Fields and a family's `parameters` are given as to the problem's `system`, and its `outputs`
        are returned too. `rtol`, `max_steps` and `field` are as in `solve`. `flux`, `error`,
        `effective`, `times`, `dt`, `u0` and `capacity` are as in `distmono solve`.
        """
        for name in [name for name, value in fields.items() if isinstance(value, Mapping)]:
            fields |= {f"{name}_{key}": value for key, value in fields.pop(name).items()}
        fields = {name: value for name, value in fields.items() if value is not None}
        if parameters is not None:
            fields = _with_options(self._by_name(parameters) or {"parameters": parameters}, fields)
        given = {name: _array(value, name) for name, value in fields.items()}
        answer = self._post("/v1/solve", given, bodies.NPZ)
        if missed := int((answer["status"] != "converged").sum()):
            warnings.warn(f"{missed} systems did not converge; see status", ConvergenceWarning, 2)
        return answer

    def info(self) -> dict[str, Any]:
        """What `distmono info --json` says of the model being served."""
        return json.loads(self._request("GET", "/v1/model", None, {}))

    def _by_name(self, given: Any) -> dict[str, Any] | None:
        """A mapping's arrays, or a table's columns for the model's named inputs, if it has any."""
        if isinstance(given, Mapping):
            return dict(given)
        fields = getattr(getattr(given, "dtype", None), "names", None)
        headings = list(getattr(given, "columns", fields or ()))
        names = _input_names(self.info()) if headings else []
        places = places_of(names, [str(heading) for heading in headings])
        return {name: given[headings[at]] for name, at in zip(names, places, strict=True)} or None

    def __del__(self) -> None:
        for connection in vars(self).get("_idle", []):
            connection.close()

    def _post(self, path: str, arrays: Mapping[str, Any], kind: str) -> dict[str, np.ndarray]:
        answer = self._request("POST", path, bodies.encode(arrays, kind), {"Content-Type": kind})
        return {k: np.require(a, requirements="W") for k, a in bodies.decode(answer, kind).items()}

    def _request(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> bytes:
        deadline = time.monotonic() + self._timeout
        while True:
            response, content = self._exchange(method, path, body, headers | self._headers)
            wait = response.getheader("Retry-After", "")
            overloaded = response.status == 503 and wait.isdigit()
            if not overloaded or time.monotonic() + int(wait) > deadline:
                break
            time.sleep(int(wait))
        if response.status == 200:
            return content
        try:
            detail = json.loads(content)["detail"]
        except (ValueError, KeyError, TypeError):
            detail = content[:200].decode(errors="replace")
        if 400 <= response.status < 500:
            raise InputError(detail)
        raise OSError(f"the service answered {response.status}: {detail}")

    def _exchange(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[http.client.HTTPResponse, bytes]:
        with self._lock:
            kept = self._idle.pop() if self._idle else None
        secure = self._url.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        connection = kept or connect(self._url.netloc, timeout=self._timeout)
        try:
            connection.request(method, self._url.path.rstrip("/") + path, body, headers)
            response = connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if kept and not isinstance(error, TimeoutError):
                # The service closes connections that have been idle.
                return self._exchange(method, path, body, headers)
            raise ConnectionError(f"no answer from {self._url.netloc}: {error}") from error
        with self._lock:
            self._idle.append(connection)
        return response, content


def _input_names(info: Mapping[str, Any]) -> list[str]:
    """The names of a model's parameters, or else of its inputs if it has several."""
    parameters = info["problem"] and info["problem"]["options"].get("parameters")
    if isinstance(parameters, Mapping):
        return list(parameters)
    inputs = info.get("inputs", [])
    if len(inputs) == 1:
        return inputs[0].get("labels", [])
    return [one["key"] for one in inputs]


def _with_options(inputs: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    if both := sorted(inputs.keys() & options.keys()):
        raise InputError(
            f"{both[0]} is both an input and an option; give the parameters as one array, with a "
            "column for each"
        )
    return inputs | options


def _address(url: str) -> SplitResult:
    with suppress(ValueError):  # as for a port that is not a number
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise InputError(f"the service's address must be like http://host:8000, not {url!r}")


def _array(value: Any, name: str) -> np.ndarray:
    """Convert `value` to a numeric array whose type every format of request body can hold."""
    masked = np.ma.is_masked(value)
    if masked and name != "fixed":
        raise InputError(f"{name} has masked entries; fill them first")
    try:
        array = np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must hold numbers, not {array.dtype.name} values")
    if array.size == 0:
        raise InputError(f"{name} is empty: its shape is {array.shape}")
    kind = {"g": np.dtype(float), "G": np.dtype(complex)}.get(array.dtype.char, array.dtype)
    array = array.astype(kind.newbyteorder("="), copy=False)
    return np.where(value.mask, np.nan, array) if masked else array
