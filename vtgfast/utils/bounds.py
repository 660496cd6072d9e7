"""Numbers with limits, as the fields of recipes and stored records. msgspec checks them."""

import sys
from typing import Annotated

from msgspec import Meta

MAX_INT, MAX_FLOAT = 2**63 - 1, sys.float_info.max  # the second keeps out infinity

Count = Annotated[int, Meta(ge=0, le=MAX_INT)]
PositiveInt = Annotated[int, Meta(ge=1, le=MAX_INT)]
TwoOrMore = Annotated[int, Meta(ge=2, le=MAX_INT)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=MAX_FLOAT)]
PositiveFloat = Annotated[float, Meta(gt=0, le=MAX_FLOAT)]
BelowOne = Annotated[float, Meta(ge=0, lt=1)]
