"""Files, folders and DataFrames in any saved form, read as blocks of labels, numbers and keys."""
