"""Traces one process's part of a request.

It puts the request's id in the log, logs a line when the request ends, and with the `otel` extra
exports a span. A span's parent is passed explicitly, as a W3C `traceparent`, so nothing depends on
which task is running.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from serving_core.errors import SetupError
from serving_core.telemetry.logs import REQUEST_ID, REQUESTS

_EXPORT_TIMEOUT_S = 2  # at exit too, so an absent collector cannot hold a drain up


@dataclass
class Span:
    """What is recorded of a request while this process serves it."""

    request_id: str = ""
    traceparent: str = ""  # for the next process; empty if nothing is traced
    # These never hold a prompt, an answer or an API key.
    fields: dict[str, str | int | float] = field(default_factory=dict)
    # Each stage's name, and its start and end by the monotonic clock.
    stages: list[tuple[str, float, float]] = field(default_factory=list)
    failure: str = ""


class Tracer:
    """Logs each request, and exports nothing."""

    @contextlib.contextmanager
    def serving(self, name: str, request_id: str, traceparent: str) -> Iterator[Span]:
        span = Span(request_id)
        previous_id = REQUEST_ID.set(request_id)
        try:
            with self._exported(name, span, traceparent):
                try:
                    yield span
                except Exception as error:
                    span.failure = span.failure or type(error).__name__
                    raise
        finally:
            fields = dict(span.fields)
            if span.failure:
                fields["failure"] = span.failure
            REQUESTS.info(name, extra={"fields": fields})
            REQUEST_ID.reset(previous_id)

    def close(self) -> None:
        """Send what is left."""

    def _exported(self, name: str, span: Span, traceparent: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class OtlpTracer(Tracer):
    """Also exports each request as an OpenTelemetry span, with a child for each stage."""

    def __init__(self, endpoint: str, service: str) -> None:
        url = _traces_url(endpoint)
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError as error:
            raise SetupError(
                f"--otlp-traces-endpoint needs OpenTelemetry ({error}). "
                f"In the checkout run: {sys.executable} -m pip install '.[otel]'"
            ) from None
        self._provider = TracerProvider(resource=Resource.create({"service.name": service}), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_S)))
        self._tracer = self._provider.get_tracer("baton")
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        self._provider.shutdown()

    @contextlib.contextmanager
    def _exported(self, name: str, span: Span, traceparent: str) -> Iterator[None]:
        from opentelemetry import trace

        parent = self._propagator.extract({"traceparent": traceparent})
        otel_span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER)
        context = trace.set_span_in_context(otel_span)
        headers: dict[str, Any] = {}
        self._propagator.inject(headers, context)
        span.traceparent = headers.get("traceparent", "")
        try:
            yield
        finally:
            offset_ns = time.time_ns() - time.monotonic_ns()
            for stage, *times_s in span.stages:
                start_ns, end_ns = (round(1e9 * at_s) + offset_ns for at_s in times_s)
                self._tracer.start_span(stage, context, start_time=start_ns).end(end_ns)
            otel_span.set_attributes({f"baton.{key}": value for key, value in span.fields.items()})
            otel_span.set_attribute("baton.request_id", span.request_id)
            if span.failure:
                otel_span.set_status(trace.StatusCode.ERROR, span.failure)
            otel_span.end()


def _traces_url(endpoint: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(endpoint)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts._replace(path=parts.path.rstrip("/") or "/v1/traces").geturl()
    raise SetupError("--otlp-traces-endpoint must be a collector's OTLP/HTTP address, such as http://HOST:4318.")
