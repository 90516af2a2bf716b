"""Progress bars that appear only once there is something to wait for."""

import time
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

DELAY_SECONDS = 1.0


class Progress(tqdm):
    """It shows in logs as well as on terminals. HF_HUB_DISABLE_PROGRESS_BARS=1 hides it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._due = time.monotonic() + DELAY_SECONDS
        options |= {"delay": DELAY_SECONDS, "mininterval": DELAY_SECONDS, "disable": False}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    def refresh(self, *args: Any, **options: Any) -> Any:
        """tqdm's own delay does not hold back a refresh that is asked for, as the hub's are."""
        return super().refresh(*args, **options) if time.monotonic() >= self._due else None
