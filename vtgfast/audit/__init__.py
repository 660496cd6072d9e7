"""Does a model look at the video? The public name is `vtgfast.training.audit`."""
