"""logitd: logprobs from language models."""
