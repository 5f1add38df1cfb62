"""Settings for the whole test run."""

import gc


def pytest_collection_finish():
    """coremltools and the tests make a large heap, which each full collection would otherwise walk again."""
    gc.freeze()
    gc.set_threshold(50_000)  # Reading a model makes many small objects, and few cycles.
