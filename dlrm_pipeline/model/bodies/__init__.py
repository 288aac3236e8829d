"""One file for each model. A body maps the embedded vectors to logits; `registry.MODELS` lists them."""
