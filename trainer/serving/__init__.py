"""The model server: a base and its adapters behind OpenAI's completion routes."""
