"""The pages of `find` and `audit`, and their plots. Nothing here is public."""

__all__: list[str] = []
