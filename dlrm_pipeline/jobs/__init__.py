"""`preprocess` and `train`. Each runs the core, and then reviews or scores what that wrote."""
