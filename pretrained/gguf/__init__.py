"""GGUF files for llama.cpp and Ollama. Nothing here imports the `gguf` package until a file is asked for."""
