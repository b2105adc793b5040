"""Starts a real ChimeraX 1.7.1 without a display, from UCSF's library wheel, and installs the bundle in it.

That wheel has no bundle metadata and no user interface, so this file supplies the metadata, registers the formats and
commands, and replaces the main window.
"""

import builtins
import collections
import collections.abc
import importlib
import importlib.util
import queue
import shutil
import site
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import pytest

FORMATS = [
    ("map", "MRC density map", "mrc", ".mrc", {"want_path": True, "batch": True}),
    ("map", "CCP4 density map", "ccp4", ".map", {"want_path": True, "batch": True}),
    ("mmcif", "mmCIF", "mmcif", ".cif", {"want_path": True}),
    ("pdb", "PDB", "pdb", ".pdb", {}),
    ("core_formats", "ChimeraX commands", "cmd", ".cxc", {"want_path": True}),
    ("core_formats", "Python", "py", ".py", {}),
]
# The packages whose classes a saved session names.
SESSION_PACKAGES = ["core", "atomic", "data_formats", "geometry", "graphics", "map"]


class UserInterface:
    """Queues the calls that other threads make, as the graphical interface does."""

    is_gui = False
    has_graphics = False

    def __init__(self, session):
        self.pending_calls = queue.Queue()

    def thread_safe(self, function, *args, **kwargs):
        self.pending_calls.put(lambda: function(*args, **kwargs))

    def run_pending_calls(self):
        while not self.pending_calls.empty():
            self.pending_calls.get()()


class MainToolWindow:
    """Replaces the dock widget of `chimerax.ui`."""

    def __init__(self, tool):
        from PyQt6.QtWidgets import QWidget

        self.ui_area = QWidget()

    def manage(self, placement):
        self.ui_area.show()


def import_chimerax(data_directory):
    for name in ("Mapping", "MutableMapping", "Iterable"):
        setattr(collections, name, getattr(collections.abc, name))
    builtins.line_profile = lambda function: function
    # The wheel's own `__init__` imports every bundle, which fails.
    package = sys.modules["chimerax"] = importlib.util.module_from_spec(importlib.util.find_spec("chimerax"))
    names = ("user_data_dir", "user_config_dir", "user_cache_dir", "site_data_dir", "site_config_dir")
    package.app_dirs = package.app_dirs_unversioned = types.SimpleNamespace(
        appname="ChimeraX", appauthor="UCSF", version="1.7.1", **dict.fromkeys(names, data_directory)
    )
    package.app_data_dir = package.app_bin_dir = package.app_lib_dir = data_directory
    sys.modules["chimerax.core.nogui"] = types.SimpleNamespace(UI=UserInterface)


def write_bundle_metadata(site_directory):
    for package in SESSION_PACKAGES:
        name = package.title().replace("_", "")
        directory = Path(site_directory, f"ChimeraX_{name}-1.7.1.dist-info")
        directory.mkdir(parents=True)
        classifier = f"ChimeraX :: Bundle :: General :: 1,99 :: chimerax.{package} ::  :: false"
        (directory / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: ChimeraX-{name}\nVersion: 1.7.1\nClassifier: {classifier}\n"
        )
        (directory / "RECORD").write_text(f"chimerax/{package}/__init__.py,,\n")


def create_bundle_info(module_name):
    api = importlib.import_module(f"chimerax.{module_name}").bundle_api
    return types.SimpleNamespace(
        name=module_name,
        installed=True,
        run_provider=lambda session, name, manager, **_: api.run_provider(session, name, manager),
    )


def register_formats_and_commands(session):
    from chimerax.core.commands import toolshed
    from chimerax.data_formats.manager import FormatsManager
    from chimerax.map_filter.vopcommand import register_volume_filtering_subcommands
    from chimerax.open_command import cmd
    from chimerax.open_command.manager import OpenManager

    from chimerax import map as maps

    session.data_formats = FormatsManager(session, "data formats")
    session.open_command = OpenManager(session, "open command")
    for module_name, name, nickname, suffix, options in FORMATS:
        info = create_bundle_info(module_name)
        session.data_formats.add_provider(info, name, category="General", suffixes=suffix, nicknames=nickname)
        session.open_command.add_provider(info, name, **options)
    cmd.register_command("open", session.logger)
    toolshed.register_command(session.logger)
    maps.register_volume_command(session.logger)
    register_volume_filtering_subcommands(session.logger)
    for name in ("cartoon", "close", "color", "hide", "move", "runscript", "select", "show", "turn", "view"):
        importlib.import_module(f"chimerax.std_commands.{name}").register_command(session.logger)


def install_bundle(session, data_directory):
    """Build the bundle's wheel from a copy of its sources, and install it offline with the manual's command."""
    from chimerax.core import python_utils
    from chimerax.core.commands import run

    source_directory = shutil.copytree(Path(__file__).parents[1], data_directory / "source")
    build_script = "import setuptools.build_meta as backend; backend.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build_script], cwd=source_directory, check=True)
    [wheel] = source_directory.glob("*.whl")
    with pytest.MonkeyPatch.context() as patch:
        # pip rejects `--user` in a virtual environment, so the user's directory is given as the prefix.
        patch.setattr(python_utils, "chimerax_python_executable", lambda: sys.executable)
        patch.setenv("PIP_PREFIX", str(data_directory))
        patch.setenv("PIP_NO_INDEX", "1")
        run(session, f"toolshed install {wheel} userOnly false noDeps true")


@pytest.fixture(scope="session")
def application(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("chimerax")
    site.USER_SITE = sysconfig.get_path("purelib", "venv", {"base": data_directory})
    write_bundle_metadata(site.USER_SITE)
    import_chimerax(str(data_directory))
    from chimerax.core import attributes, core_settings, tools, toolshed, undo
    from chimerax.core.session import Session

    session = Session("ChimeraX", minimal=False)
    core_settings.init(session)
    toolshed.init(session.logger, check_available=False, remote_url="http://127.0.0.1")
    session.toolshed = toolshed.get_toolshed()
    attributes.RegAttrManager(session)
    session.undo = undo.Undo(session, first=True)
    session.tools = tools.Tools(session, first=True)
    from chimerax import atomic, surface

    for bundle in (atomic, surface):
        bundle.bundle_api.initialize(session, None)
    register_formats_and_commands(session)
    install_bundle(session, data_directory)
    return session


@pytest.fixture
def session(application):
    """An empty session, whose `messages` collects the log."""
    from chimerax.core.logger import HtmlLog

    class Log(HtmlLog):
        def log(self, level, message, image_info, is_html):
            application.messages.append(message)
            return True

    application.messages, log = [], Log()
    application.logger.add_log(log)
    yield application
    application.logger.remove_log(log)
    application.models.close(application.models.list())


@pytest.fixture
def panel(session, monkeypatch):
    """The widget of the tool, which is started as the Tools menu does, in Qt without a display."""
    from PyQt6 import QtWidgets

    qt_application = QtWidgets.QApplication(["ChimeraX", "-platform", "offscreen"])
    monkeypatch.setitem(sys.modules, "Qt.QtWidgets", QtWidgets)
    monkeypatch.setitem(sys.modules, "chimerax.ui", types.SimpleNamespace(MainToolWindow=MainToolWindow))
    [(bundle_info, tool_name)] = session.toolshed.find_bundle_for_tool("Find Antibodies")
    with monkeypatch.context() as patch:
        patch.setattr(session.ui, "is_gui", True)
        tool = bundle_info.start_tool(session, tool_name)
    yield tool.tool_window.ui_area
    tool.delete()
    qt_application.quit()
