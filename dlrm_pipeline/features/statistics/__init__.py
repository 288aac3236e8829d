"""Click statistics: the count and click rate of values, and of pairs of values, as inputs of the model."""
