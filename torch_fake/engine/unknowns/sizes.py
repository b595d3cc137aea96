"""numpy's functions whose results have sizes that depend on values. This module does not need numpy."""

SIZE_DEPENDS_ON_VALUES = {
    "nonzero", "flatnonzero", "argwhere", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
    "bincount", "extract", "compress", "where",
}  # fmt: skip
NEEDS_ALL_VALUES = {"trim_zeros", "union1d", "intersect1d", "setdiff1d", "setxor1d"}
