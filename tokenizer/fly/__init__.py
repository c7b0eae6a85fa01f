"""The tokens of Fly.io's tokenizer, which a client holds sealed and sends with each request."""
