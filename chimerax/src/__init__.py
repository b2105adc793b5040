"""The ChimeraX bundle of crai-batch: the command `antibodies` and the tool Find Antibodies."""

from typing import Any

from chimerax.core.toolshed import BundleAPI


class _CraiBatchAPI(BundleAPI):
    api_version = 1

    @staticmethod
    def register_command(bundle_info: Any, command_info: Any, logger: Any) -> None:
        from .command import register_command

        register_command(logger)

    @staticmethod
    def start_tool(session: Any, bundle_info: Any, tool_info: Any) -> Any:
        from .tool import FindAntibodiesTool

        return FindAntibodiesTool(session, tool_info.name)


bundle_api = _CraiBatchAPI()
