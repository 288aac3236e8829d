"""What histories and counters share: both are computed from the events that came before a row."""
