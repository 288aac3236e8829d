"""The DLRM's forward pass in numba, for requests. Only `conversion.py` imports torch."""
