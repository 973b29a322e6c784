"""TensorRT-LLM's descriptions of a model, as adapters to and from transformers' config."""
