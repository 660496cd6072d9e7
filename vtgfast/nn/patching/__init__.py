"""`vtgfast.patch`: its rules, the trial of a swap, and the class that a swapped part gets."""
