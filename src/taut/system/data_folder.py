"""Find taut's folder for the user's data."""

import os
from pathlib import Path


def user_data_folder() -> Path:
    """Return $TAUT_HOME, or else taut's folder where this system keeps a user's data. It may not exist yet."""
    if own := os.environ.get("TAUT_HOME"):
        return Path(os.path.expanduser(own)).absolute()  # noqa: PTH111 (Path's version raises for an unknown user)
    from platformdirs import user_data_path

    return user_data_path("taut", appauthor=False).absolute()
