"""The programs' interfaces in Anchor 0.30's format, and what lets anchorpy use them."""
