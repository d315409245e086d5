"""OpenAI's Responses and Anthropic's Messages. Each request is retold as a chat completion."""
