"""Between texts and token ids: tokenizers, chat templates and streams, as in transformers."""
