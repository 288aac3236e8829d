"""What a model was trained on, and how far new rows are from that."""
