"""`python3 scripts/gpu_run.py ARGUMENTS` is `python3 ARGUMENTS`, with this checkout and the GPU bundle on its paths.

It first unpacks whichever of the bundle's parts have arrived. With no part, it uses this Python's own packages.
"""

import os
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY))

from scripts.bundle_parts import BundleError, find_parts, read_manifest, unpack  # noqa: E402

BUNDLE = REPOSITORY / ".gpu-bundle"
LAYERS = {
    "baton": "Baton's packages, UCX, Redis and SmolLM2's tokenizer",
    "vllm": "vLLM",
    "weights": "SmolLM2's weights",
}


def unpack_layers(bundle: Path) -> set[str]:
    """Returns the layers that are ready, and says which are not."""
    manifest = read_manifest(bundle)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if manifest.python != python:
        raise BundleError(
            f"The bundle in {bundle} is for Python {manifest.python}, and {sys.executable} is {python}. "
            f"Name another, as in: make PYTHON=python{manifest.python}"
        )
    ready = set()
    for layer, contents in LAYERS.items():
        missing = unpack(bundle, manifest, layer)
        if not missing:
            ready.add(layer)
            continue
        message = f"The bundle lacks {contents}. Copy {', '.join(missing)} to {bundle}."
        if layer == "baton":
            raise BundleError(message)
        print(f"note: {message}", file=sys.stderr)
    return ready


def environment(bundle: Path) -> dict[str, str]:
    """This process's variables, with the checkout and the bundle's unpacked layers first on each path."""
    env = dict(os.environ)

    def prepend(name: str, folder: Path) -> None:
        if env.get(name):
            env[name] = f"{folder}{os.pathsep}{env[name]}"
        else:
            env[name] = str(folder)

    if find_parts(bundle):
        ready = unpack_layers(bundle)
        prepend("PYTHONPATH", bundle / "baton" / "site")
        prepend("PATH", bundle / "baton" / "bin")
        model_layer = "weights" if "weights" in ready else "baton"  # the latter has all but the weights
        env["HF_HUB_CACHE"] = str(bundle / model_layer / "hub")
        env["HF_HUB_OFFLINE"] = "1"
        if "vllm" in ready:
            env["GPU_BUNDLE_VLLM"] = str(bundle / "vllm")
    prepend("PYTHONPATH", REPOSITORY)
    return env


if __name__ == "__main__":
    try:
        os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment(BUNDLE))
    except BundleError as error:
        sys.exit(f"error: {error}")
