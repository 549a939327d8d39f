"""Runs the tests in isolated/ in a network namespace that has loopback only, so that a fault can reach nothing."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT, missing, program, source_weights

pytestmark = pytest.mark.own_engine

# Two addresses that count as public, and lead back to this namespace.
SETUP = 'ip link set lo up && ip address add 1.2.3.4/32 dev lo && ip address add 1.2.3.5/32 dev lo && exec "$@"'


def isolated(module, **variables):
    program("ip", "the package iproute2")
    enter = [program("unshare", "the package util-linux"), "--map-root-user", "--net", "sh", "-c", SETUP, "-"]
    if subprocess.run([*enter, "true"]).returncode:
        missing("This machine does not let you make a network namespace.")
    command = [*enter, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/isolated/{module}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout, done.stdout


def test_egress():
    isolated("test_egress.py")


def test_injection(sandbox):
    isolated("test_injection.py")


@pytest.mark.timeout(600)
def test_real_servers(weights):
    for name in ("ollama", "llama-server"):
        program(name, "conda-forge")
    source_weights(download=True)
    isolated("test_real_servers.py")


@pytest.mark.timeout(600)
def test_jobs(database_server):
    isolated("test_jobs.py", JOBS_DATABASE=database_server.new_database(by_socket=True))
