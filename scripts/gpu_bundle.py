"""Packs what a GPU machine with no network lacks, by the recipe in gpu_bundle.toml. scripts/gpu_run.py unpacks it."""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer
from huggingface_hub.file_download import repo_folder_name

from baton.settings import DEFAULT_MODEL
from model_engine.loading.download import locate
from scripts.bundle_parts import BundleError, Manifest, write_parts
from scripts.gpu_run import BUNDLE, LAYERS, REPOSITORY
from serving_core.errors import SetupError

RECIPE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())

# Redis runs under the loader and the C library that it came with, so the other machine's do not matter.
_REDIS_LAUNCHER = """\
#!/bin/sh
redis=${0%/*}/../redis
LC_ALL=C exec "$redis/ld-linux-x86-64.so.2" --library-path "$redis" "$redis/redis-server" "$@"
"""


def install(section: dict[str, Any], target: Path, *options: str) -> None:
    """Unpacks a section's wheels, as built for the other machine, into `target`."""
    machine = RECIPE["machine"]
    newest_glibc_minor = int(machine["glibc"].split(".")[1])
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, newest_glibc_minor + 1))]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    command += [f"--target={target}", f"--python-version={machine['python']}"]
    command += ["--ignore-requires-python"]  # pip checks that against this Python, not the one named
    command += [f"--platform={tag}_x86_64" for tag in tags]
    pip = subprocess.run([*command, *options, *section["packages"]])
    if pip.returncode != 0:
        raise BundleError("pip could not fetch the packages of scripts/gpu_bundle.toml. Its own message is above.")
    _delete_matches(target, section["leave_out"])


def _delete_matches(target: Path, patterns: list[str]) -> None:
    for pattern in patterns:
        for path in list(target.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def copy_redis(layer: Path) -> None:
    """Makes `layer/bin/redis-server`, from the one on PATH and every library that it loads."""
    program = shutil.which("redis-server")
    if program is None:
        raise BundleError("There is no redis-server on PATH. Run scripts/ensure-redis.")
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))
    (layer / "redis").mkdir(parents=True)
    for file in [program, *libraries]:
        shutil.copy(file, layer / "redis")
    launcher = layer / "bin" / "redis-server"
    launcher.parent.mkdir()
    launcher.write_text(_REDIS_LAUNCHER)
    launcher.chmod(0o755)


def copy_model(layer: Path, with_weights: bool) -> None:
    """Makes `layer/hub`, a Hugging Face cache that holds the default model."""
    source = locate(DEFAULT_MODEL)
    entry = layer / "hub" / repo_folder_name(repo_id=DEFAULT_MODEL, repo_type="model")
    ignore = None if with_weights else shutil.ignore_patterns("*.safetensors")
    shutil.copytree(source, entry / "snapshots" / source.name, ignore=ignore)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(source.name)


def pack(part_bytes: int) -> Manifest:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise BundleError(
            f"The bundle takes this machine's Redis, so make it on x86-64 Linux, not {platform.platform()}."
        )
    with tempfile.TemporaryDirectory() as staging:
        layers = {layer: Path(staging, layer) for layer in LAYERS}
        print("Fetching the packages and the model.", flush=True)
        copy_redis(layers["baton"])
        copy_model(layers["baton"], with_weights=False)
        copy_model(layers["weights"], with_weights=True)
        install(RECIPE["baton"], layers["baton"] / "site", f"--constraint={REPOSITORY / 'constraints.txt'}")
        install(RECIPE["vllm"], layers["vllm"])
        print("Compressing, which takes some minutes.", flush=True)
        return write_parts(layers, BUNDLE, part_bytes, RECIPE["machine"]["python"])


def main(part_mib: Annotated[int, typer.Option(min=8, help="The most that one part may hold.")] = 56) -> None:
    try:
        manifest = pack(part_mib << 20)
    except (BundleError, SetupError) as error:
        sys.exit(f"error: {error}")
    for layer, contents in LAYERS.items():
        print(f"{', '.join(manifest.parts_of(layer))}: {contents}")
    print(f"Copy them from {BUNDLE} to the same folder of the checkout on the GPU machine.")


if __name__ == "__main__":
    typer.run(main)
