"""The inference servers vLLM and SGLang."""
