"""One file for each model. A body maps the embedded vectors to logits; `options/recipe.py` lists them in `MODELS`."""
