"""Every setting, declared once. Its flag, its BATON_ variable and its help follow from the field."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

from proxy.limits import IN_FLIGHT
from serving_core.errors import SetupError
from serving_core.sharding import ParallelConfig
from serving_core.slo import SLO

if TYPE_CHECKING:  # it imports numpy, which `--help` should not wait for
    from proxy.routing.rebalancer import RebalancePolicy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Role = Literal["prefill", "decode", "unified"]
TransportName = Literal["auto", "tcp", "ipc", "ucx", "nccl"]


def flag(help: str, **options: Any) -> Any:
    return typer.Option(help=help, **options)


@dataclass(frozen=True)
class EngineSettings:
    """What a worker runs, and how. `up` hands these on to each of its workers."""

    device: Annotated[Literal["auto", "cpu", "cuda"], flag("Where the model runs. auto: a GPU if there is one.")] = (
        "auto"
    )
    kernels: Annotated[
        Literal["auto", "reference", "cpu", "triton"],
        flag("cpu: tuned for this host. triton: for a GPU. reference: plain PyTorch."),
    ] = "auto"
    transport: Annotated[
        TransportName,
        flag("What carries KV between workers. auto: on GPUs, the quickest that each pair has; on CPUs, tcp."),
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"], flag("auto: safetensors. dummy: random weights, from the config alone.")
    ] = "auto"
    kv_dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16", "int8"],
        flag("How KV is stored. The triton kernels also compute in it, but for int8. auto: 16 bits."),
    ] = "auto"
    block_size: Annotated[int, flag("Tokens in a KV block.", min=1, max=4096)] = 16
    kv_blocks: Annotated[int | None, flag("KV blocks for each worker.", min=1, show_default="from memory")] = None
    memory_fraction: Annotated[
        float, flag("On a CPU: share of the memory that the model leaves free to use for KV.", min=0, max=1)
    ] = 0.5
    gpu_memory_fraction: Annotated[
        float | None,
        flag(
            "Share of its GPU's memory that each worker may take in all.",
            min=0.001,
            max=1,
            show_default="0.9, which `up` divides among a GPU's workers",
        ),
    ] = None
    cuda_graphs: Annotated[Literal["on", "off"], flag("Replay decodes and other small steps as CUDA graphs.")] = "on"
    deterministic: Annotated[
        bool,
        typer.Option("--deterministic", help="On a GPU, give the same bits in any batch and on every route."),
    ] = False
    max_model_len: Annotated[
        int | None, flag("Most tokens in a prompt and its answer.", min=2, show_default="the model's")
    ] = None
    max_batch_tokens: Annotated[
        int | None,
        flag("Token budget of a step, and so the chunk size.", min=1, max=1 << 17, show_default="256; GPU: 4096"),
    ] = None
    max_batch_size: Annotated[
        int | None, flag("Most requests that a worker runs at once.", min=1, max=4096, show_default="128; GPU: 256")
    ] = None
    max_mixed_tokens: Annotated[
        int | None,
        flag(
            "Most prompt tokens in a step that also decodes. It bounds the gaps in running streams.",
            min=1,
            show_default="32 a thread or 256 a GPU; on a unified worker, what fits in the proxy's --slo-tpot",
        ),
    ] = None
    pipeline_batches: Annotated[
        int | None, flag("Steps that a pipeline has under way at once.", min=1, max=256, show_default="one a stage")
    ] = None
    max_waiting: Annotated[int, flag("Requests that may queue on a worker; the next gets a 429.", min=1)] = 1024
    hold_timeout: Annotated[float, flag("Seconds that a finished prefill's KV waits to be fetched.", min=0.01)] = 30.0
    drain_timeout: Annotated[
        float,
        flag(
            "Seconds that a draining worker lets requests finish, before they move to other workers.", min=0, max=3600
        ),
    ] = 5.0
    finish_timeout: Annotated[
        float, flag("Seconds more that it gives the requests that no other worker can take.", min=0, max=86400)
    ] = 120.0
    release: Annotated[
        str | None,
        flag(
            "A label that the cluster has not had yet lets workers change its weights, flags or version.",
            metavar="LABEL",
        ),
    ] = None
    trust_remote_code: Annotated[
        bool,
        typer.Option("--trust-remote-code", help="Run Python files that come with the model's config or tokenizer."),
    ] = False
    threads: Annotated[int | None, flag("Compute threads for each worker.", min=1, show_default="one a core")] = None
    quantize: Annotated[Literal["none", "int8"], flag("int8: hold the weights in 8 bits, with a scale a row.")] = "none"
    speculate: Annotated[
        Literal["none", "ngram"],
        flag("ngram: guess tokens from the prompt and the answer, and check them in one step."),
    ] = "none"
    kv_offload_gb: Annotated[
        float,
        flag("GB in which each worker keeps evicted KV: host memory for a GPU, a file for a CPU.", min=0, max=1e6),
    ] = 0
    kv_offload_dir: Annotated[
        Path | None,
        flag(
            "Where that file is. With it, a GPU worker uses one too.",
            metavar="DIR",
            show_default="the temporary folder",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.device == "cuda" and self.kernels == "cpu":
            raise SetupError("--kernels cpu cannot run on --device cuda. Leave one of the two out.")
        if self.deterministic and self.kernels == "reference":
            raise SetupError("--kernels reference cannot be --deterministic. Leave one of the two out.")


@dataclass(frozen=True)
class WorkerSettings:
    """Where one worker process lives."""

    redis: Annotated[str, flag("The directory, such as redis://HOST:6379.", metavar="URL")]
    host: Annotated[str, flag("Address that gRPC and the KV transport listen on.")] = "127.0.0.1"
    port: Annotated[int, flag("Port for gRPC. 0: any free one.", min=0, max=65535)] = 0
    advertise_host: Annotated[
        str | None, flag("Address that others reach this worker at.", show_default="--host, or this machine's own")
    ] = None
    cores: Annotated[str | None, flag("Cores to pin the worker to, such as 0-3,8.", show_default="all")] = None
    workers_on_host: Annotated[int, flag("Workers that share this machine's free memory equally.", min=1)] = 1
    tp: Annotated[int, flag("Tensor parallelism: ranks that share each layer.", min=1, max=256)] = 1
    pp: Annotated[int, flag("Pipeline parallelism: stages that the layers are divided into.", min=1, max=256)] = 1
    gpu_locks: Annotated[Path | None, flag("Claim a GPU that no other worker with this folder has.", metavar="DIR")] = (
        None
    )
    metrics_port: Annotated[
        int | None, flag("Serve /metrics, /health and /live on this port of --host.", min=0, max=65535)
    ] = None
    admin_key: Annotated[str | None, flag("The key for /metrics.", metavar="KEY")] = None


@dataclass(frozen=True)
class Degrees:
    """Each pool's --tp and --pp, for `up`."""

    prefill_tp: Annotated[int, flag("Tensor parallelism of each prefill worker.", min=1, max=256)] = 1
    prefill_pp: Annotated[int, flag("Pipeline parallelism of each prefill worker.", min=1, max=256)] = 1
    decode_tp: Annotated[int, flag("Tensor parallelism of each decode worker.", min=1, max=256)] = 1
    decode_pp: Annotated[int, flag("Pipeline parallelism of each decode worker.", min=1, max=256)] = 1
    unified_tp: Annotated[int, flag("Tensor parallelism of each unified worker.", min=1, max=256)] = 1
    unified_pp: Annotated[int, flag("Pipeline parallelism of each unified worker.", min=1, max=256)] = 1

    def of(self, role: str) -> ParallelConfig:
        return ParallelConfig(getattr(self, f"{role}_tp"), getattr(self, f"{role}_pp"))


@dataclass(frozen=True)
class TelemetrySettings:
    log_format: Annotated[Literal["plain", "json"], flag("How log lines are written.")] = "plain"
    log_requests: Annotated[
        bool, typer.Option("--log-requests", help="Log a line for each request, with its times but no text.")
    ] = False
    otlp_traces_endpoint: Annotated[
        str | None, flag("Send traces to this OpenTelemetry collector, such as http://HOST:4318.", metavar="URL")
    ] = None


@dataclass(frozen=True)
class TargetSettings:
    slo_ttft: Annotated[float, flag("The target for the time to a first token.", metavar="MS", min=1, max=1e9)] = 2000
    slo_tpot: Annotated[float, flag("The target for the gap between tokens.", metavar="MS", min=1, max=1e9)] = 150

    def targets(self) -> SLO:
        return SLO(self.slo_ttft / 1e3, self.slo_tpot / 1e3)


@dataclass(frozen=True)
class RoutingSettings(TargetSettings):
    """What a proxy decides by, real or simulated."""

    split: Annotated[
        Literal["auto", "always"],
        flag("auto: split unless the decode worker is clearly quicker alone. always: while a prefill worker lives."),
    ] = "auto"
    rebalance: Annotated[
        bool, typer.Option("--rebalance", help="Move workers between the pools as the traffic changes.")
    ] = False
    rebalance_window: Annotated[
        float, flag("Seconds of traffic that the pools' recommended sizes follow.", min=1, max=3600)
    ] = 30.0
    min_prefill: Annotated[int, flag("The fewest prefill workers to recommend or leave.", min=1)] = 1
    min_decode: Annotated[int, flag("The fewest decode workers to recommend or leave.", min=1)] = 1
    max_in_flight: Annotated[int, flag("Requests that the proxy takes at once; the next gets a 429.", min=1)] = (
        IN_FLIGHT
    )

    def rebalancing(self) -> "RebalancePolicy":
        from proxy.routing.rebalancer import RebalancePolicy

        return RebalancePolicy(self.rebalance, self.rebalance_window, self.min_prefill, self.min_decode)


@dataclass(frozen=True)
class ProxySettings(RoutingSettings):
    host: Annotated[str, flag("Address to serve HTTP on.")] = "127.0.0.1"
    port: Annotated[int, flag("Port to serve HTTP on. 0: any free one.", min=0, max=65535)] = 8000
    shutdown_timeout: Annotated[
        float, flag("Seconds that answers under way get when the proxy is stopped.", min=0, max=86400)
    ] = 120.0
    served_model_name: Annotated[
        list[str] | None, flag("A name that clients may ask for. Repeatable.", show_default="MODEL")
    ] = None
    chat_template: Annotated[str | None, flag("A Jinja file, or its text.", show_default="the model's")] = None
    tool_call_parser: Annotated[
        Literal["auto", "hermes", "llama3_json", "mistral"],
        flag("How the model writes tool calls. auto: by its template."),
    ] = "auto"
    reasoning_parser: Annotated[
        Literal["auto", "none", "think", "qwen3", "deepseek_r1"],
        flag("Whether <think> text goes to the reasoning field. auto: if the chat template has that form."),
    ] = "auto"
    api_key: Annotated[list[str] | None, flag("A client's key. Repeatable; each is a tenant.", metavar="KEY")] = None
    admin_key: Annotated[
        str | None,
        flag("The key for /cluster, /metrics and the status page. Without it an API key can read them.", metavar="KEY"),
    ] = None
    behind_gateway: Annotated[
        bool,
        typer.Option("--behind-gateway", help="A gateway in front checks the clients, so no key is needed here."),
    ] = False
    published_host: Annotated[
        str | None,
        flag("In a container: the address that the port is published on. On loopback it needs no key.", metavar="HOST"),
    ] = None
    allowed_origins: Annotated[
        list[str] | None, flag("Let web pages from there call the API (CORS). Repeatable; * is all.", metavar="ORIGIN")
    ] = None
    allowed_hosts: Annotated[
        list[str] | None, flag("A further host name that a server with no key answers to. Repeatable.", metavar="NAME")
    ] = None
    ssl_certfile: Annotated[Path | None, flag("Serve HTTPS with this PEM certificate.")] = None
    ssl_keyfile: Annotated[Path | None, flag("Its key.", show_default="in --ssl-certfile")] = None


@dataclass(frozen=True)
class ClusterSettings:
    """How proxies and workers know each other."""

    cluster_secret: Annotated[
        str | None, flag("Shared by all workers and proxies.", metavar="SECRET", show_default="none; `up` makes one")
    ] = None
    cluster_cert: Annotated[Path | None, flag("Use TLS for gRPC, with this PEM certificate for the name `baton`.")] = (
        None
    )
    cluster_key: Annotated[Path | None, flag("Its key.")] = None
    cluster_ca: Annotated[Path | None, flag("Who signed it.", show_default="--cluster-cert itself")] = None


@dataclass(frozen=True)
class ClientSettings:
    url: Annotated[str, flag("The proxy's address.")] = "http://127.0.0.1:8000"
    api_key: Annotated[list[str] | None, flag("A client's key.", metavar="KEY")] = None
    admin_key: Annotated[str | None, flag("The operator's key.", metavar="KEY")] = None
    ssl_ca: Annotated[Path | None, flag("Who signed the proxy's certificate.", show_default="the system's")] = None


@dataclass(frozen=True)
class DoctorSettings:
    redis: Annotated[
        str | None, flag("A cluster's directory. Its workers and their links are checked too.", metavar="URL")
    ] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], flag("The device to check.")] = "auto"
    transport: Annotated[TransportName, flag("The transport to try. auto: each.")] = "auto"


@dataclass(frozen=True)
class WorkerCounts:
    """How many workers `up` starts. With no count given, one prefill and one decode worker."""

    prefill: Annotated[int | None, flag("Prefill workers.", min=0, show_default="1, or 0 if a count is given")] = None
    decode: Annotated[int | None, flag("Decode workers.", min=0, show_default="1, or 0 if a count is given")] = None
    unified: Annotated[int | None, flag("Workers that do both.", min=0, show_default="0")] = None

    def roles(self) -> list[Role]:
        counts = dataclasses.asdict(self)
        if all(count is None for count in counts.values()):
            return ["prefill", "decode"]
        return [role for role in get_args(Role) for _ in range(counts[role] or 0)]


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """The command-line words that give these settings again."""
    values = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    given = {name: value for name, value in values.items() if value is not None and value is not False}
    return [name if value is True else f"{name}={value}" for name, value in given.items()]


def engine_from_environment() -> EngineSettings:
    """For a command that has no flags for it."""
    app, found = typer.Typer(), []

    @app.command()
    @with_flags
    def read(*, engine: EngineSettings) -> None:
        found.append(engine)

    app([], standalone_mode=False)
    return found[0]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """For Typer, spread each parameter that is a settings class into its fields, and give every flag its variable."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    spread = [part for name, whole in parameters.items() for part in groups.get(name, {name: whole}).values()]
    for parameter in spread:
        get_args(parameter.annotation)[1].envvar = f"BATON_{parameter.name.upper()}"

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, value in values.items():
            if isinstance(value, float) and math.isnan(value):  # which passes any check of a range
                raise SetupError(f"--{name.replace('_', '-')} is nan. Give a number.")
        for name, fields in groups.items():
            values[name] = parameters[name].annotation(**{field: values.pop(field) for field in fields})
        command(**values)

    keyword_only = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in spread]
    gather.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return gather
