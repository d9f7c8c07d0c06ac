"""What each step may spend by default. Products are multiplications; the figures suit a few processor cores."""

# Exact curvature. A linear model gets more, because only with it do its answers match real refits.
EXACT_PRODUCTS, EXACT_BYTES = 1e11, 2**30
LINEAR_EXACT_PRODUCTS, LINEAR_EXACT_BYTES = 5e12, 6 * 2**30
SURVEY_PRODUCTS = 5e10  # the largest pass that also takes the gradient

# Each of EK-FAC's passes. A larger one takes a sample of rows, but no fewer than these.
FISHER_PRODUCTS = 2e11
FACTOR_ROWS, EIGENVALUE_ROWS = 512, 1024
FEW_OUTPUTS = 32  # up to which the Fisher matrix may be exact, and deflation helps
SAMPLES, WIDE_SAMPLES = 4096, 256  # over all rows; a sample of many outputs already averages over them

# By the most parameters and products in a pass: deflation at all, and with enough blocks to forget its random start.
DEFLATION_PARAMETERS, DEFLATION_PRODUCTS = 2**22, 1e10
THOROUGH_PARAMETERS, THOROUGH_PRODUCTS = 2**20, 1e10
CALIBRATION_PRODUCTS, PROBE_ELEMENTS = 4e9, 2**26

UNSKETCHED_BYTES = 2**31  # a larger index takes longer to build, cache and scan than a shortlist takes to rescore
SKETCH_SIDE = 76  # which makes a row 54,876 bytes
NARROWEST_SIDE, NARROWEST_ASKED_SIDE = 32, 12  # 4,100 and 220 bytes
CHUNK_BYTES = 8 * 2**20  # a chunk is copied several times on its way to the cache

REFINING_PRODUCTS = 1e11  # in one pass, of which a group's step takes a few
HELD_OUT_ELEMENTS = 2**29  # of whole gradients, in leaving each row out
VALIDATION_PRODUCTS = 2e12  # in the forward passes of all training runs


def batch_bytes(device_type: str, memory: int, model_bytes: int) -> int:
    """On a CPU a large batch falls out of the caches, which pays only if the weights do too."""
    return min(memory // 8, max(3 * model_bytes, 2**32 if device_type == "cuda" else 2**28))
