"""The wheel carries all that the package reads."""

import os
import subprocess
import sys
import zipfile

from helpers import ROOT

USE = """
import acc_ray as acc
from acc_ray.config.project import Project
from acc_ray.shipped import SHIPPED
with acc.testing.start([Project.load().role("assistant")], acc.testing.ScriptedModel(["Hello."])) as team:
    print(team.run("assistant", "Hi").output, SHIPPED)
"""


def test_the_wheel_has_the_roles_and_the_built_policy(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site := tmp_path / "site")
    said = subprocess.check_output([sys.executable, "-c", USE], env=os.environ | {"PYTHONPATH": str(site)}, text=True)
    assert said == f"Hello. {site}/acc_ray/data\n"
