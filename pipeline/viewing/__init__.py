"""Looking at results: the images that they remember, and the pictures and records made of them."""
