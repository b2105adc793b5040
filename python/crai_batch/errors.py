"""The exceptions that `crai_batch` raises."""


class CraiError(Exception):
    """The base class of all errors of the library."""


class InvalidArgumentError(CraiError, ValueError):
    """A parameter is out of range or conflicts with another."""


class NotFoundError(CraiError, FileNotFoundError):
    """A file, URL or archive entry does not exist."""


class FetchError(CraiError):
    """A file cannot be read or downloaded."""


class InvalidMapError(CraiError):
    """A map is corrupt, truncated or not in MRC format."""


class UnsupportedMapError(CraiError):
    """A valid file cannot be screened, such as a 2D image or an empty map."""


class InvalidStructureError(CraiError):
    """A structure is missing, corrupt, or not in PDB or mmCIF format."""


class InvalidManifestError(CraiError):
    """A manifest or data frame cannot be parsed or is ambiguous."""


class InvalidModelError(CraiError):
    """A model file is corrupt or unsupported."""


class ResultsError(CraiError):
    """A results directory is corrupt, has other settings, or an output would replace a file of the user's."""


class DeviceError(CraiError):
    """A GPU is absent, was lost, or failed its self-check."""
