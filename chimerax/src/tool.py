"""The tool panel. It only builds and runs the `antibodies` command."""

from typing import Any

from chimerax.atomic import AtomicStructure
from chimerax.core import models
from chimerax.core.commands import StringArg, run
from chimerax.core.errors import UserError
from chimerax.core.tools import ToolInstance
from chimerax.map import Volume
from chimerax.ui import MainToolWindow
from Qt.QtWidgets import QCheckBox, QComboBox, QFormLayout, QLineEdit, QPushButton

MODEL_TRIGGERS = (models.ADD_MODELS, models.REMOVE_MODELS, models.MODEL_ID_CHANGED, models.MODEL_NAME_CHANGED)


class ModelMenu(QComboBox):
    """A menu of the open models of one class. The selection survives changes of model ids."""

    def __init__(self, model_class: type, *, is_optional: bool) -> None:
        super().__init__()
        self._model_class = model_class
        self._default_items: list[Any] = [None] if is_optional else []
        self._items: list[Any] = []

    def get_model(self) -> Any:
        return self._items[self.currentIndex()] if self._items else None

    def update_items(self, session: Any) -> None:
        selected_model = self.get_model()
        self._items = self._default_items + sorted(session.models.list(type=self._model_class), key=lambda m: m.id)
        self.clear()
        self.addItems(["None" if model is None else f"#{model.id_string} {model.name}" for model in self._items])
        self.setCurrentIndex(self._items.index(selected_model) if selected_model in self._items else 0)


class FindAntibodiesTool(ToolInstance):
    def __init__(self, session: Any, tool_name: str) -> None:
        super().__init__(session, tool_name)
        self.tool_window = MainToolWindow(self)
        self._map_menu = ModelMenu(Volume, is_optional=False)
        self._antibody_menu = ModelMenu(AtomicStructure, is_optional=True)
        self._antigen_menu = ModelMenu(AtomicStructure, is_optional=True)
        self._count_field = QLineEdit()
        self._count_field.setPlaceholderText("Unknown, or such as 2 or fv=2,vhh=1")
        self._split_box = QCheckBox("One model for each antibody")
        button = QPushButton("Find antibodies")
        button.clicked.connect(self._run_command)
        layout = QFormLayout(self.tool_window.ui_area)
        layout.addRow("Map", self._map_menu)
        layout.addRow("Number of antibodies", self._count_field)
        layout.addRow("Own antibody", self._antibody_menu)
        layout.addRow("Antigen", self._antigen_menu)
        layout.addRow(self._split_box)
        layout.addRow(button)
        self._handlers = [session.triggers.add_handler(name, self._update_menus) for name in MODEL_TRIGGERS]
        self._update_menus()
        self.tool_window.manage("side")

    def delete(self) -> None:
        for handler in self._handlers:
            handler.remove()
        super().delete()

    def _update_menus(self, *_: Any) -> None:
        for menu in (self._map_menu, self._antibody_menu, self._antigen_menu):
            menu.update_items(self.session)

    def _run_command(self) -> None:
        volume = self._map_menu.get_model()
        if volume is None:
            self.session.logger.error("Open a map first.")
            return
        words = ["antibodies", f"#{volume.id_string}"]
        if count := self._count_field.text().strip():
            words.append(f"count {StringArg.unparse(count)}")
        if self._split_box.isChecked():
            words.append("splitModels true")
        for keyword, menu in [("antibodyModel", self._antibody_menu), ("antigenModel", self._antigen_menu)]:
            if (structure := menu.get_model()) is not None:
                words.append(f"{keyword} #{structure.id_string}")
        try:
            run(self.session, " ".join(words))
        except UserError as error:
            self.session.logger.error(str(error))
