"""Baton as a user installs it: outside the checkout, with no Redis on PATH."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.cluster import serving

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options).strip()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_baton_serves(source, tiny_model, tmp_path):
    project, home = tmp_path / "project", tmp_path / "venv"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, project)
        (target,) = tmp_path.glob("baton_serve-*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            run(*git, *step, cwd=project)
        target = f"git+{project.as_uri()}"

    # The new environment borrows the dependencies. A borrowed folder's .pth files, so our editable install, stay out.
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", target, cwd=tmp_path)
    shutil.rmtree(project)
    assert run(python, "-c", "import proxy; print(proxy.__file__)", cwd=tmp_path).startswith(str(packages))

    env = os.environ | {"PATH": str(home / "bin")}
    with serving("up", tiny_model, command=[home / "bin/baton"], cwd=tmp_path, env=env) as cluster:
        assert "embedded" in cluster.process.output
        assert cluster.complete([5] * 40).route["transferred_tokens"] == 40
