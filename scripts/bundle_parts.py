"""The GPU bundle's format: folders, called layers, compressed into parts of a bounded size.

A layer is a tar file cut into blocks, each compressed alone, so that all cores can share the work. A part is a zip
file of some blocks and of the manifest, which lists every block with its part and its SHA-256. So any one part tells
which others are missing. Only the standard library is used, as it runs before anything is installed.
"""

import dataclasses
import hashlib
import json
import lzma
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

_MANIFEST = "manifest.json"
_STAMP = ".unpacked"
# Before compression a block is a quarter of a part's size, so each part but the last ends up about 3/4 full or more.
_BLOCKS_PER_PART = 4
# The share of a part that is kept for the manifest and the zip file's index.
_HEADROOM = 1 / 64


class BundleError(Exception):
    """The bundle cannot be made or used. The message says what to do."""


@dataclass(frozen=True)
class Block:
    """A compressed piece of a layer's tar file, and the part that holds it."""

    part: str
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """What a bundle holds, and which Python it is for."""

    python: str
    layers: dict[str, list[Block]]

    def parts_of(self, layer: str) -> list[str]:
        return sorted({block.part for block in self.layers[layer]})


def find_parts(bundle: Path) -> list[Path]:
    return sorted(bundle.glob("part-[0-9][0-9]"))


def write_parts(layers: Mapping[str, Path], bundle: Path, part_bytes: int, python: str) -> Manifest:
    """Replaces the bundle's parts. The layers fill them in the order given."""
    room_bytes = int(part_bytes * (1 - _HEADROOM))
    contents: dict[str, dict[str, bytes]] = {}  # for each part, its blocks by their SHA-256
    manifest = Manifest(python, {layer: [] for layer in layers})
    free_bytes = 0
    for layer, folder in layers.items():
        for data in _compress(folder, part_bytes // _BLOCKS_PER_PART):
            if len(data) > free_bytes:
                part = f"part-{len(contents) + 1:02}"
                contents[part] = {}
                free_bytes = room_bytes
            block = Block(part, hashlib.sha256(data).hexdigest())
            manifest.layers[layer].append(block)
            contents[part][block.sha256] = data
            free_bytes -= len(data)
    _replace_parts(bundle, manifest, contents)
    return manifest


def _replace_parts(bundle: Path, manifest: Manifest, contents: Mapping[str, Mapping[str, bytes]]) -> None:
    bundle.mkdir(parents=True, exist_ok=True)
    for old in find_parts(bundle):
        old.unlink()
    for part, blocks in contents.items():
        with zipfile.ZipFile(bundle / part, "w") as archive:
            archive.writestr(_MANIFEST, json.dumps(dataclasses.asdict(manifest)))
            for name, data in blocks.items():
                archive.writestr(name, data)


def read_manifest(bundle: Path) -> Manifest:
    """The bundle must have a part. All that it has must come from one build."""
    first, *others = find_parts(bundle)
    text = _read(first, _MANIFEST)
    for other in others:
        if _read(other, _MANIFEST) != text:
            raise BundleError(f"{first} and {other} come from different runs of `make gpu-bundle`. Copy both again.")
    fields = json.loads(text)
    layers = {}
    for layer, blocks in fields["layers"].items():
        layers[layer] = [Block(**block) for block in blocks]
    return Manifest(fields["python"], layers)


def unpack(bundle: Path, manifest: Manifest, layer: str) -> list[str]:
    """Makes the folder `bundle/layer`, unless it is up to date. Returns the parts that it needs and lacks."""
    blocks = manifest.layers[layer]
    folder = bundle / layer
    stamp = " ".join(block.sha256 for block in blocks)
    if (folder / _STAMP).is_file() and (folder / _STAMP).read_text() == stamp:
        return []
    shutil.rmtree(folder, ignore_errors=True)
    missing = [part for part in manifest.parts_of(layer) if not (bundle / part).is_file()]
    if missing:
        return missing

    with tempfile.TemporaryFile(dir=bundle) as file, ThreadPoolExecutor() as pool:
        file.writelines(pool.map(lambda block: _decompress(bundle, block), blocks))
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            archive.extractall(folder, filter="data")
    (folder / _STAMP).write_text(stamp)  # last, so that a run that is cut short leaves no layer that looks whole
    return []


def _compress(folder: Path, block_bytes: int) -> list[bytes]:
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor() as pool:
        with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
            archive.add(folder, ".")
        file.seek(0)
        blocks = iter(lambda: file.read(block_bytes), b"")
        return list(pool.map(lzma.compress, blocks))


def _decompress(bundle: Path, block: Block) -> bytes:
    data = _read(bundle / block.part, block.sha256)
    if hashlib.sha256(data).hexdigest() != block.sha256:
        raise BundleError(f"{bundle / block.part} is damaged (a block's SHA-256 is wrong). Copy it again.")
    return lzma.decompress(data)


def _read(part: Path, name: str) -> bytes:
    try:
        with zipfile.ZipFile(part) as archive:
            return archive.read(name)
    except (zipfile.BadZipFile, KeyError, EOFError) as error:
        raise BundleError(f"{part} is damaged ({error}). Copy it again.") from None
