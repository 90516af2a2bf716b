"""Fields that OpenAI, vLLM or FastDeploy honour and logitd does not. Ignoring one would change the answer in silence.

Each comes with the value that asks for nothing, which clients often send. Their other fields, such as `store`,
`metadata` and `stream_interval`, leave the answer as it is, and are ignored like any unknown field.
"""

from typing import Any

UNSUPPORTED: dict[str, Any] = {
    # Input.
    **dict.fromkeys(["audio", "content_parts", "features", "image_data", "images", "multi_modal_data"]),
    **dict.fromkeys(["chat_template", "disable_chat_template", "documents", "prompt_embeds", "suffix"]),
    **dict.fromkeys(["function_call", "functions", "moderation", "web_search_options"]),
    **dict.fromkeys(["ec_transfer_params", "kv_transfer_params", "lora_path", "lora_request"]),
    # Sampling.
    **dict.fromkeys(["bad_words_token_ids", "logits_processors", "repetition_detection", "trace_decode_token_ids"]),
    **dict.fromkeys(["extra_args", "use_beam_search", "vllm_xargs", "watermarking"]),
    **dict.fromkeys(["guided_whitespace_pattern", "structural_tag"]),
    **dict.fromkeys(["reasoning_ended", "reasoning_max_tokens", "reasoning_parser_kwargs", "response_max_tokens"]),
    "verbosity": "medium",
    # What the reply holds.
    **dict.fromkeys(["prompt_logprob_start", "prompt_logprob_token_ids", "return_prompt_text"]),
    "include_reasoning": True,
    "modalities": ["text"],
    "output_mode": "tokens",
}
