"""Everything that looks for trouble in data or in a model. Each check gives `Finding`s."""
