"""A data set's batches, as the loop and `predict` get them."""

from vtgfast.data.loader import Loader


def training_batches(dataset, size, rng, device):
    return Loader(dataset, device).load(
        [dataset.training_plan(group) for group in dataset.draw_pass(size, rng)]
    )


def inference_batches(dataset, size, device):
    """Each with its crops."""
    plans = dataset.inference_plans(size)
    return zip((plan.crops for plan in plans), Loader(dataset, device).load(plans), strict=True)
