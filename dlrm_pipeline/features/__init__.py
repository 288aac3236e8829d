"""What only some jobs need, a folder for each. The core finds them by name, in `registry.py`."""
