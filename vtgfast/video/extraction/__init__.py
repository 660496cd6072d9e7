"""Writing feature stores."""
