"""What training with shuffled videos buys, and what it costs."""
