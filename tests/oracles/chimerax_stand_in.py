"""Runs a .cxc file's `runscript` commands as ChimeraX does, and prints the path of each file that they open.

The first opened file, which is the map, is also copied to the path in the second argument.
"""

import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

script_path, map_copy_path = map(Path, sys.argv[1:])
opened_paths = []


def run_command(session, command):
    verb, path, *_ = shlex.split(command)
    assert verb == "open"
    if not opened_paths and not path.startswith("emdb:"):
        shutil.copy(path, map_copy_path)
    opened_paths.append(path)


sys.modules["chimerax.core.commands"] = SimpleNamespace(run=run_command)
os.chdir(script_path.parent)
for line in script_path.read_text().splitlines():
    if line.startswith("runscript"):
        sys.argv = shlex.split(line)[1:]
        runpy.run_path(sys.argv[0], {"session": None})
print("\n".join(opened_paths), end="")
