"""The GPU benchmark's models and requests, and the least time that a card could take for them."""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
QWEN_06B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
# So small that only the host's work is left to measure.
WEIGHTLESS = LLAMA_8B | {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 2048,
}


@dataclass(frozen=True)
class Workload:
    model: dict
    count: int
    clients: int
    prompt_tokens: tuple[int, int]  # The shortest and the longest.
    output_tokens: tuple[int, int]
    options: dict = field(default_factory=dict)

    @property
    def scores_prompts(self):
        return "prompt_logprobs" in self.options

    def requests(self, seed=0):
        """Each is (prompt ids, output tokens). The seed changes only the ids, so that no run meets a warm cache."""
        lengths, ids = random.Random(0), random.Random(seed)
        vocabulary = range(self.model["vocab_size"])
        return [
            (ids.choices(vocabulary, k=lengths.randint(*self.prompt_tokens)), lengths.randint(*self.output_tokens))
            for _ in range(self.count)
        ]

    @property
    def tokens(self):
        """What the rate counts: scored tokens, or else output tokens."""
        return sum(len(prompt) if self.scores_prompts else output for prompt, output in self.requests())

    def shrunk(self):
        count, clients = min(self.count, 4), min(self.clients, 4)
        return Workload(WEIGHTLESS, count, clients, (8, 16), (min(self.output_tokens[0], 8),) * 2, self.options)

    def warm_up(self):
        return replace(self, count=self.clients, output_tokens=(min(self.output_tokens[0], 4),) * 2)

    def least_seconds(self, bytes_per_second, flops):
        """The slower of the matmuls' arithmetic, and reading the 16-bit weights and cache at each step."""
        model, requests = self.model, self.requests()
        *layer, head = (outputs * inputs for outputs, inputs in matrices(model))
        body = sum(layer) * model["num_hidden_layers"]
        rows = sum(len(prompt) + output - 1 for prompt, output in requests)
        head_rows = rows if self.scores_prompts else self.tokens
        outputs = [output for _, output in requests]
        steps = max(*outputs, sum(outputs) / self.clients)
        keys_read = sum((len(prompt) + output / 2) * (output - 1) for prompt, output in requests)
        key_size = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]
        arithmetic = 2 * (body * rows + head * head_rows) / flops
        return max(arithmetic, 2 * ((body + head) * steps + keys_read * key_size) / bytes_per_second)


_MIXED = Workload(QWEN_06B, 256, 256, (100, 1024), (100, 1024))
WORKLOADS = {
    "single": Workload(LLAMA_8B, 2, 1, (32, 32), (256, 256)),
    "batch": Workload(LLAMA_8B, 1000, 1000, (128, 128), (128, 128)),
    "score": Workload(LLAMA_8B, 256, 32, (1024, 1024), (1, 1), {"prompt_logprobs": 20}),
    "mixed": _MIXED,
    "mixed-logprobs": replace(_MIXED, options={"logprobs": 20}),
    "mixed-penalties": replace(_MIXED, options={"repetition_penalty": 1.1, "frequency_penalty": 0.1}),
}
_STREAMED = {"logprobs": 5, "stream": True, "stream_options": {"include_usage": True}}
STREAMING = Workload(WEIGHTLESS, 256, 256, (16, 16), (256, 256), _STREAMED)


def matrices(model):
    """The (outputs, inputs) of a layer's four matmuls, then of the head."""
    width, inner, head_dim = model["hidden_size"], model["intermediate_size"], model["head_dim"]
    heads, kv_heads = model["num_attention_heads"], model["num_key_value_heads"]
    layer = [((heads + 2 * kv_heads) * head_dim, width), (width, heads * head_dim), (2 * inner, width), (width, inner)]
    return [*layer, (model["vocab_size"], width)]


def write_model(model, folder):
    """A config is all that `--load-format dummy` needs."""
    Path(folder, "config.json").write_text(json.dumps(model))
    return str(folder)
