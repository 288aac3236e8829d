"""The cells of a log as numbers and keys, from bytes of text or from Arrow arrays."""
