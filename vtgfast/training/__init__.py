"""The loop, recipes and run folders, and the functions behind the commands."""

from vtgfast.reports.findings import Audit
from vtgfast.training.auditing import audit
from vtgfast.training.environment import info
from vtgfast.training.fitting import train
from vtgfast.training.importing import import_checkpoint
from vtgfast.training.inference import Answer
from vtgfast.training.loaded import LoadedRun
from vtgfast.training.outcome import Outcome
from vtgfast.training.predicting import predict
from vtgfast.training.profiling import Profile, profile
from vtgfast.training.recipe import Recipe, load_recipe, recipe_names

__all__ = [
    "Answer",
    "Audit",
    "LoadedRun",
    "Outcome",
    "Profile",
    "Recipe",
    "audit",
    "import_checkpoint",
    "info",
    "load_recipe",
    "predict",
    "profile",
    "recipe_names",
    "train",
]
