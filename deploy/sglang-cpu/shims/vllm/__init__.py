"""Not vLLM: only the one name that SGLang imports from it on a platform without kernels."""
