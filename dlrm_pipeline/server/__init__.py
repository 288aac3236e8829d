"""The HTTP server: KServe's V1 protocol, metrics, and swapping models."""
