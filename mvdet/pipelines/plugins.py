"""The `plugins` key: the user's own modules. Only a caller names them, never a model folder."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from runpy import run_path

from mvdet.errors import MvdetError


def import_plugins(plugins: Iterable[str]) -> None:
    """Each is a module's name or a .py file."""
    for plugin in plugins:
        try:
            run_path(str(Path(plugin).expanduser())) if plugin.endswith(".py") else import_module(plugin)
        except (ImportError, FileNotFoundError) as error:
            raise MvdetError(
                f"plugin {plugin} cannot be imported ({error}): give a .py file or an installed module"
            ) from error
