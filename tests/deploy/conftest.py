import os
import subprocess

import pytest

from scripts.compose_check.docker import find_compose
from tests.deploy.tools import ROOT


@pytest.fixture(scope="module", autouse=True)
def deploy_tools():
    subprocess.run([ROOT / "scripts/ensure-deploy-tools"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(ROOT / ".venv/deploy-tools/bin"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def compose(deploy_tools):
    return find_compose()
