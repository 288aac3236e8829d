"""The schema, and a class for each plain role that a column can have."""
