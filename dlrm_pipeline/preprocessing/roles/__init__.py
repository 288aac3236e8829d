"""Each column's role: what the user said, else what its values suggest, with its name as a hint."""
