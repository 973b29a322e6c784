"""llama.cpp's file format. All modules here need the `gguf` extra."""
