"""Run by a Python that has vLLM: checks what it reads against vLLM's and Ray's own classes, and starts neither."""

import dataclasses
import json
import sys

from ray.llm._internal.serve.core.configs.openai_api_models import ChatCompletionRequest
from ray.llm._internal.serve.core.server.builder import _get_deployment_name
from ray.serve.config import AutoscalingConfig
from ray.serve.llm import LLMServingArgs
from ray.serve.llm.deployment import LLMServer
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import FrontendArgs
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

given = json.load(sys.stdin)
configs = LLMServingArgs.model_validate(given["args"]).llm_configs
known = {field.name for arguments in (AsyncEngineArgs, FrontendArgs) for field in dataclasses.fields(arguments)}
for config in configs:
    assert config.engine_kwargs.keys() <= known, config.engine_kwargs.keys() - known  # LLMConfig takes any key
    assert config.deployment_config["autoscaling_config"].keys() <= AutoscalingConfig.model_fields.keys()
    engine = config.get_engine_config()
    assert (
        engine.num_devices
        == AsyncEngineArgs(**engine.get_initialization_kwargs() | {"model": "."}).tensor_parallel_size
    )
for parser in given["parsers"]:
    assert ToolParserManager.get_tool_parser(parser)
for parser in given["reasoning"]:
    assert ReasoningParserManager.get_reasoning_parser(parser)
assert "reasoning_parser" in known
for body in given["bodies"]:
    assert not ChatCompletionRequest.model_validate(body).model_extra, body
print(json.dumps([f"{LLMServer.__name__}:{_get_deployment_name(config)}" for config in configs]))
