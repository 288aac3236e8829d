"""Training for logs that change with time: new ids, and more weight for recent rows."""
