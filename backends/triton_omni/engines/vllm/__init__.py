"""Stock vLLM as a thinker's engine. Only `release` can be imported where vLLM is absent."""
