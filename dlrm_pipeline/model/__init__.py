"""The DLRM and its parts. Shapes: B rows, N numeric columns, S id slots, F vectors of width D."""
