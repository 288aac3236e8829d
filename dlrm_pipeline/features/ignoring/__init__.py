"""train --ignore: columns that the dataset has, and that the model does not read."""
