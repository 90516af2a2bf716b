"""OpenAI's Responses API, without stored state: chat under other names."""
