"""GGUF files for llama.cpp and Ollama.

converter.py and architectures/ say what a family is to llama.cpp. model.py and adapter.py write the two kinds of
file, and need the `gguf` package, which is an extra. Importing this package does not.
"""
