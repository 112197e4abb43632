"""Baton as a user installs it: outside the checkout, with no Redis on PATH."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.cluster import serving

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options).strip()


def install(target, home):
    """Into a new environment at `home`. Returns the bytes of each file that was installed, but pip's own records."""
    # It borrows the dependencies. A borrowed folder's .pth files, so our editable install, stay out.
    venv.create(home, symlinks=True, clear=True)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [home / "bin/python", "-m", "pip"]
    run(*pip, "install", *OFFLINE, "--ignore-installed", "--no-compile", target, cwd=home)
    files = [home / "bin/baton", *packages.rglob("*")]
    return {
        file: file.read_bytes() for file in files if file.is_file() and file.name not in ("RECORD", "direct_url.json")
    }


def test_a_wheel_and_a_git_url_install_the_same_baton_and_it_serves(tiny_model, tmp_path):
    project, home = tmp_path / "project", tmp_path / "venv"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        run(*git, *step, cwd=project)
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, project)
    (wheel,) = tmp_path.glob("baton_serve-*.whl")
    from_git = install(f"git+{project.as_uri()}", home)
    assert install(wheel, home) == from_git
    shutil.rmtree(project)

    env = os.environ | {"PATH": str(home / "bin"), "PYTHONPATH": ""}
    location = run(home / "bin/python", "-c", "import proxy; print(proxy.__file__)", cwd=tmp_path, env=env)
    assert location.startswith(str(home / "lib"))
    with serving("up", tiny_model, command=[home / "bin/baton"], cwd=tmp_path, env=env) as cluster:
        assert "embedded" in cluster.process.output
        assert cluster.complete([5] * 40).route["transferred_tokens"] == 40
