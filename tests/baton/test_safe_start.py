"""Settings that would be unsafe or ignored stop a start."""

import json
import re
from pathlib import Path

import pytest
import typer

from baton.cli.environment import prepare_variables
from baton.cli.main import app, known_variables
from baton.credentials import check_proxy_settings, check_redis_password, read_cluster_auth
from baton.settings import ClusterSettings, ProxySettings
from serving_core.errors import SetupError
from tests.support.commands import error_of

DEPLOY = Path(__file__).parents[2] / "deploy"
PROXY = ["proxy", "--port=0", "--redis=redis://127.0.0.1:1"]


def prepare(environment):
    return prepare_variables(environment, known_variables())


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", ""])
def test_beyond_loopback_a_proxy_needs_a_key_or_a_gateway(host):
    for unsafe in ({}, {"published_host": "0.0.0.0"}):
        with pytest.raises(SetupError, match=r"BATON_API_KEY.*--behind-gateway"):
            check_proxy_settings(ProxySettings(host=host, **unsafe))
    for safe in ({"api_key": ["k"]}, {"admin_key": "k"}, {"behind_gateway": True}, {"published_host": "127.0.0.1"}):
        check_proxy_settings(ProxySettings(host=host, **safe))


def test_the_images_own_command_says_what_it_needs():
    command = json.loads(re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1])
    assert "BATON_PUBLISHED_HOST=127.0.0.1" in error_of(*command)


@pytest.mark.parametrize("secret", ["change-me", "CHANGEME", "change_me_please", "YOUR_KEY", "...", "<key>", "$(KEY)"])
def test_a_placeholder_is_no_secret(secret):
    for use in (
        lambda: check_proxy_settings(ProxySettings(api_key=["real", secret])),
        lambda: check_proxy_settings(ProxySettings(admin_key=secret)),
        lambda: read_cluster_auth(ClusterSettings(cluster_secret=secret), serves=True),
        lambda: check_redis_password(f"rediss://user:{secret}@localhost:6379/1"),
        lambda: check_redis_password(f"unix:///redis.sock?db=1&password={secret}"),
    ):
        with pytest.raises(SetupError, match="is a placeholder"):
            use()


def test_a_client_may_send_any_key_as_the_server_need_not_be_batons():
    assert "No answer" in error_of("chat", "--url=http://127.0.0.1:1", "--api-key=changeme")


@pytest.mark.parametrize("command", ["up", "proxy", "decode"])
def test_each_server_refuses_the_examples_redis_password(command):
    assert "make-env" in error_of(command, "--redis=redis://:change-me@127.0.0.1:1")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("BATON_TENSOR_PARALLEL_SIZE", "BATON_DECODE_TP"),
        ("BATON_MAX_MODEL_LENGTH", "BATON_MAX_MODEL_LEN"),
        ("BATON_API_KEYS", "BATON_API_KEY"),
        ("BATON_APIKEY", "BATON_API_KEY"),
        ("BATON_PROT", "BATON_PORT"),
        ("baton_api-key", "BATON_API_KEY"),
    ],
)
def test_a_misspelt_variable_is_refused_with_the_right_name(name, meant):
    with pytest.raises(SetupError, match=f"{name} is set.*{meant}\\b"):
        prepare({name: "2"})


def test_the_command_line_refuses_them():
    assert "BATON_TP" in error_of(*PROXY, BATON_TENSOR_PARALLEL_SIZE="2")
    assert "--decode-tp" in error_of("up", BATON_TP="2")


def test_a_scripts_own_variable_is_only_reported():
    assert prepare({"BATON_VERSION": "1", "BATON_TEST_MODEL": "m", "PATH": "/"}) == [
        "BATON_TEST_MODEL",
        "BATON_VERSION",
    ]


def test_every_flags_variable_and_the_examples_are_known():
    commands = typer.main.get_command(app).commands.values()
    assert known_variables() == {parameter.envvar for command in commands for parameter in command.params}
    names = re.findall(r"BATON_\w+", (DEPLOY / ".env.example").read_text())
    assert prepare(dict.fromkeys([*names, "BATON_VECTOR_SHAPE"], "1")) == []


def test_what_kubernetes_says_of_a_service_is_no_setting():
    environment = {}
    for service in ("BATON", "BATON_REDIS", "BATON_METRICS"):
        environment |= {f"{service}_{name}": "tcp://10.0.0.1:80" for name in ("PORT", "PORT_80_TCP")}
        others = ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_80_TCP_ADDR", "PORT_80_TCP_PORT")
        environment |= {f"{service}_{name}": "80" for name in others}
    assert prepare(environment) == [] and not environment.keys() & known_variables()


def test_vllms_key_counts_where_baton_has_none():
    for own, taken in (({}, "v"), ({"BATON_API_KEY": ""}, "v"), ({"BATON_API_KEY": "b"}, "b")):
        environment = own | {"VLLM_API_KEY": "v"}
        prepare(environment)
        assert environment["BATON_API_KEY"] == taken
    with pytest.raises(SetupError, match="holds one key"):
        prepare({"VLLM_API_KEY": "two words"})
