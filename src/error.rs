//! The library's error type.
//!
//! An [`Error`] has an [`ErrorKind`], which callers match on, a cause, and the contexts that were added while it
//! propagated. The kind alone determines the [`ErrorScope`] and the `cause` column of a failed entry.

use std::error::Error as StdError;
use std::fmt::{self, Display};

/// A result whose error is the library's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input is a valid file that cannot be screened.
    Skipped(SkipReason),
    /// The file, URL or archive entry does not exist.
    NotFound,
    /// One file cannot be read or downloaded, although its host works.
    Fetch,
    /// The map is corrupt, truncated or not in MRC format.
    InvalidMap,
    /// The structure is corrupt or not in PDB or mmCIF format.
    InvalidStructure,
    /// The settings require a structure, and the entry has no readable one.
    MissingStructure,
    /// The work needs more memory than the limit allows.
    OutOfMemory,
    /// Inference or fitting failed for one map.
    Detection,
    /// A bug in this library, such as a panic.
    Internal,
    /// A host is unreachable, or does not serve its files.
    HostUnavailable,
    /// The download cache cannot be written.
    Cache,
    /// A device is absent, was lost, or failed its self-check.
    Device,
    /// A parameter is out of range or conflicts with another.
    InvalidArgument,
    /// A manifest cannot be parsed or is ambiguous.
    InvalidManifest,
    /// A model, checkpoint or template file is corrupt or unsupported.
    InvalidModel,
    /// A dataset or other training input is corrupt or insufficient.
    InvalidDataset,
    /// A results directory is corrupt, or in a later format.
    InvalidStore,
    /// A directory was created with another model or other settings.
    ConfigConflict,
    /// An output would replace a file that this program did not write, or that was modified since.
    ForeignFile,
    /// A file system operation failed.
    Io,
    /// The operation was cancelled.
    Cancelled,
}

/// Why a valid file is not screened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SkipReason {
    /// The file holds an image, a stack, or values that are not densities.
    NotDensityMap,
    /// The voxel size exceeds the limit.
    CoarseVoxels,
    /// The cell angles are not right angles.
    SkewedCell,
    /// No density is above the solvent level.
    EmptyMap,
    /// The archive describes the map as a tomogram.
    Tomogram,
    /// The archive reports a resolution worse than the cut-off.
    LowResolution,
}

/// What an error affects during a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorScope {
    /// One entry. It gets a row with the cause, and the failure counts as an attempt.
    Entry,
    /// A resource that entries share. The failure counts as no attempt, and ends the run if it repeats.
    Environment,
    /// The run, which ends.
    Run,
}

impl ErrorKind {
    /// Returns what an error of this kind affects during a run.
    pub fn get_scope(self) -> ErrorScope {
        use ErrorKind::*;
        match self {
            Skipped(_) | NotFound | Fetch | InvalidMap | InvalidStructure | MissingStructure | OutOfMemory
            | Detection | Internal => ErrorScope::Entry,
            HostUnavailable | Cache | Device => ErrorScope::Environment,
            InvalidArgument | InvalidManifest | InvalidModel | InvalidDataset | InvalidStore | ConfigConflict
            | ForeignFile | Io | Cancelled => ErrorScope::Run,
        }
    }

    /// Returns the value of the `cause` column, or `None` for a kind that ends the run instead of producing a row.
    pub fn get_cause(self) -> Option<&'static str> {
        use ErrorKind::*;
        Some(match self {
            Skipped(reason) => reason.get_cause(),
            NotFound => "not found",
            Fetch | HostUnavailable | Cache => "cannot fetch",
            InvalidMap => "bad map file",
            InvalidStructure | MissingStructure => "no structure",
            OutOfMemory => "not enough memory",
            Detection | Device => "detection failed",
            Internal => "internal error",
            _ => return None,
        })
    }
}

impl SkipReason {
    /// Returns the value of the `cause` column.
    pub fn get_cause(self) -> &'static str {
        match self {
            SkipReason::NotDensityMap => "not a 3D density map",
            SkipReason::CoarseVoxels => "coarse voxels",
            SkipReason::SkewedCell => "skewed cell",
            SkipReason::EmptyMap => "empty map",
            SkipReason::Tomogram => "tomogram",
            SkipReason::LowResolution => "low resolution",
        }
    }
}

/// An error of this library. Its text includes every context and the full chain of causes.
#[derive(Debug, thiserror::Error)]
pub struct Error {
    kind: ErrorKind,
    /// Innermost first.
    contexts: Vec<String>,
    cause: Box<dyn StdError + Send + Sync>,
}

impl Error {
    /// Creates an error from a typed `cause` or a message.
    pub fn new(kind: ErrorKind, cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Error {
        Error { kind, contexts: Vec::new(), cause: cause.into() }
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Replaces the category, for a caller that knows which resource failed.
    pub fn with_kind(self, kind: ErrorKind) -> Error {
        Error { kind, ..self }
    }

    /// Assigns `kind` to an error that would otherwise end the run, for a caller that works on one entry's input.
    pub(crate) fn confine_to_entry(self, kind: ErrorKind) -> Error {
        if self.kind.get_cause().is_some() || self.kind == ErrorKind::Cancelled { self } else { self.with_kind(kind) }
    }

    /// Prefixes the text with `context`.
    pub fn context(mut self, context: impl Display) -> Error {
        self.contexts.push(context.to_string());
        self
    }

    /// Returns the first cause of type `E`, such as a [`Mismatch`] or a [`std::io::Error`].
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        self.iter_causes().find_map(|cause| cause.downcast_ref())
    }

    /// Returns whether a cause has type `E`.
    pub fn is<E: StdError + 'static>(&self) -> bool {
        self.downcast_ref::<E>().is_some()
    }

    fn iter_causes(&self) -> impl Iterator<Item = &(dyn StdError + 'static)> {
        std::iter::successors(Some(&*self.cause as &(dyn StdError + 'static)), |&cause| cause.source())
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages = self.contexts.iter().rev().cloned().chain(self.iter_causes().map(ToString::to_string));
        f.write_str(&messages.collect::<Vec<_>>().join(": "))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        Error::new(ErrorKind::Io, error)
    }
}

/// A value differs from the required one.
#[derive(Debug, thiserror::Error)]
#[error("{subject} is {actual}, expected {expected}")]
pub struct Mismatch {
    /// The name of the value.
    pub subject: String,
    /// The required value or range.
    pub expected: String,
    /// The value that was found.
    pub actual: String,
}

impl Mismatch {
    /// Formats the three values.
    pub fn new(subject: impl Display, expected: impl Display, actual: impl Display) -> Mismatch {
        Mismatch { subject: subject.to_string(), expected: expected.to_string(), actual: actual.to_string() }
    }
}

/// A size or count exceeds a documented limit.
#[derive(Debug, thiserror::Error)]
#[error("{subject} is {actual}, which exceeds the limit of {limit}")]
pub struct LimitExceeded {
    /// The name and unit of the quantity.
    pub subject: &'static str,
    /// The largest allowed value.
    pub limit: u64,
    /// The value that was found, or reached before reading stopped.
    pub actual: u64,
}

/// Adds a context to the error of a `Result`, and keeps its kind.
pub(crate) trait Context<T>: Sized {
    fn with_context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T>;

    fn context(self, context: impl Display) -> Result<T> {
        self.with_context(|| context)
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn with_context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T> {
        self.map_err(|error| error.into().context(context()))
    }
}

/// Converts `None`, or any error, to an [`Error`] of a given kind.
pub trait Classify<T> {
    fn or_kind<C: Display>(self, kind: ErrorKind, context: impl FnOnce() -> C) -> Result<T>;
}

impl<T> Classify<T> for Option<T> {
    fn or_kind<C: Display>(self, kind: ErrorKind, message: impl FnOnce() -> C) -> Result<T> {
        self.ok_or_else(|| Error::new(kind, message().to_string()))
    }
}

impl<T, E: StdError + Send + Sync + 'static> Classify<T> for Result<T, E> {
    fn or_kind<C: Display>(self, kind: ErrorKind, context: impl FnOnce() -> C) -> Result<T> {
        let cause_to_error = |cause: Box<dyn StdError + Send + Sync>| match cause.downcast::<Error>() {
            Ok(error) => error.with_kind(kind),
            Err(cause) => Error::new(kind, cause),
        };
        self.map_err(|error| cause_to_error(error.into()).context(context()))
    }
}

/// Creates an [`Error`] from an [`ErrorKind`] variant and either format arguments or a typed cause.
macro_rules! format_error {
    ($kind:ident, $format:literal $($arguments:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($format $($arguments)*))
    };
    ($kind:ident, $cause:expr $(,)?) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, $cause)
    };
}

/// Returns an error, with the arguments of `format_error!`.
macro_rules! bail {
    ($($arguments:tt)+) => {
        return Err($crate::error::format_error!($($arguments)+))
    };
}

/// Returns an error unless the condition holds. The other arguments are those of `format_error!`.
macro_rules! ensure {
    ($condition:expr, $($arguments:tt)+) => {
        if !std::convert::identity::<bool>($condition) {
            $crate::error::bail!($($arguments)+);
        }
    };
}

pub(crate) use {bail, ensure, format_error};
