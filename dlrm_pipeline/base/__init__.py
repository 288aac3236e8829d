"""What every other package builds on: files, arrays, compiled loops and the console."""
