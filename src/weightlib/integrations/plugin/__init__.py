"""All that the plugins for vLLM and SGLang share. Each adds only its hooks."""
