"""preprocess --position: the effect of the slot in which an item was shown, learned apart from the item."""
