"""What every other package builds on: files, arrays, typed records and the console."""
