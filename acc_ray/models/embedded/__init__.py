"""SmolLM2 on onnxruntime: the model that works with nothing configured."""
