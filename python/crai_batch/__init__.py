"""Finds antibodies (Fabs and nanobodies) in cryo-EM maps."""

from ._batch import Results, RunSummary, open_results, run
from ._detection import Detector, detect
from ._native import VERSION, Detection, DetectionResult, Table
from .errors import CraiError

__version__: str = VERSION
__all__ = [
    "CraiError",
    "Detection",
    "DetectionResult",
    "Detector",
    "Results",
    "RunSummary",
    "Table",
    "detect",
    "open_results",
    "run",
]
