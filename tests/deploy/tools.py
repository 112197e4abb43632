"""Compose and Helm, as a user runs them."""

import json
import os
import subprocess
from pathlib import Path

import typer
import yaml

from baton.cli import main as cli

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/baton"
WITH_GPUS = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"]


class Refused(Exception):
    pass


def run(*command, variables=None, **options):
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | (variables or {})
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    if result.returncode:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def services(compose, *flags, env_file=".env.example", **variables):
    variables["COMPOSE_FILE"] = "docker-compose.yml"  # and no override file of the developer's
    output = run(*compose, "--env-file", env_file, *flags, "config", "--format=json", variables=variables, cwd=DEPLOY)
    return json.loads(output)["services"]


def render(values=None, *flags, release="baton"):
    """The chart's objects, by kind and name."""
    command = ["helm", "template", release, CHART, "--namespace=serving", *flags, "--values=-"]
    objects = filter(None, yaml.safe_load_all(run(*command, input=json.dumps(values or {}))))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def variables_of(command):
    """Those that `baton COMMAND` reads."""
    return {parameter.envvar for parameter in typer.main.get_command(cli.app).commands[command].params}


def settings_from(arguments, environment, monkeypatch):
    """What `baton` makes of a container's arguments and variables. Each BATON_ variable must be one that it reads."""
    given = {name: value for name, value in environment.items() if name.startswith("BATON_") and value is not None}
    assert given.keys() <= variables_of(arguments[0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", given)
        return typer.main.get_command(cli.app).commands[arguments[0]].make_context("baton", arguments[1:]).params
