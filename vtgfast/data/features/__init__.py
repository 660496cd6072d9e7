"""Arrays of video features: where they are, and how a model gets them."""
