"""Finding a log's time and its groups of rows, and cutting the splits so that neither leaks."""
