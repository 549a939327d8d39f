"""Ray's own `ray start`, with its usage reports and its probes of cloud metadata addresses turned off."""

import os
import site
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from acc_ray.runtime.head import QUIET


def ray_start(words: Sequence[str]) -> None:
    os.environ.update(QUIET, RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/")  # it reports once that it is off
    if "--head" not in words or "127.0.0.1" not in (word.rpartition("=")[2] for word in words):
        del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    from ray._private.node import Node
    from ray.scripts.scripts import start

    start_api_server = Node.start_api_server

    def start_quietly(node: Any, **options: Any) -> None:
        """The server probes unless its user's folder has this file. Workers keep the real folder."""
        folder = Path(tempfile.mkdtemp(dir=node.get_session_dir_path()))
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        (folder / ".ray").symlink_to(Path.home() / ".ray")
        with patch.dict(os.environ, HOME=str(folder), PYTHONUSERBASE=site.getuserbase()):
            start_api_server(node, **options)

    Node.start_api_server = start_quietly
    start.main([*words], "acc node")
