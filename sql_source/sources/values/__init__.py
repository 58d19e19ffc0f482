"""Give values their types, and lose nothing of them."""
