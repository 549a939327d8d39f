# `acc inference render` turns this into the serveConfigV2 of rayservice.yaml.
agent:
  collective_id: sol-01
models:
  - model_id: chat
    backend: serve
    model: Qwen/Qwen2.5-7B-Instruct
    serving: {engine: vllm, min_replicas: 1, max_replicas: 4, tensor_parallel_size: 1, accelerator_type: L40S}
