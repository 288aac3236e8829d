"""train --monotone: scores that only rise, or only fall, with a number."""
