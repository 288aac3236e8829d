"""Side tables: --join adds the columns of a table to each row that holds one of its keys."""
