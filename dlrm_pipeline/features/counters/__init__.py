"""Counters: the recent views and clicks of each id or pair of ids, as they were known when a row was scored."""
