"""Whether a model fits a card, and what its caches then hold, from its config alone."""
