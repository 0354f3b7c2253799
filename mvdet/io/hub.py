"""Pretrained weights from huggingface.co: fetched once, with no telemetry, and never asked after again."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from mvdet.errors import MvdetError

MAX_TIMEOUT_SECONDS = 24 * 3600
"""The hub's HTTP client overflows on a timeout of over 24 days, which is how HF_HUB_ETAG_TIMEOUT is set to "never"."""


def fetch[Loaded](load: Callable[..., Loaded], repository: str, **options: Any) -> Loaded:
    """Calls `hf_hub_download` or a `from_pretrained`. The network is used only if the cache lacks the files."""
    from huggingface_hub import constants  # slow to import

    # The environment variables are read once, on import, which timm may have done already.
    etag_timeout = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    with patch.multiple(constants, HF_HUB_DISABLE_TELEMETRY=True, HF_HUB_ETAG_TIMEOUT=etag_timeout):
        with suppress(OSError):
            return load(repository, local_files_only=True, **options)
        try:
            return load(repository, **options)
        except Exception as error:  # each of its HTTP clients has its own kinds
            raise MvdetError(
                f"cannot download {repository} ({type(error).__name__}): connect to huggingface.co once, "
                "or set HF_HOME to a copy of its cache from a machine that can"
            ) from error
