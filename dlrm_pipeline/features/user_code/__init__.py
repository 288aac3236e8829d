"""A model, an interaction or a loss that the user wrote, in place of a built-in one."""
