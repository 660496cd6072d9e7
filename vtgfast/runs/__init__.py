"""Recipes, run folders, and a trained model's predictions. The public names are in `vtgfast.training`."""
