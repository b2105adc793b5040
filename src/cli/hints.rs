//! Advice that names a flag. Library errors name only parameters and values.

use crate::error::{Error, ErrorKind, SkipReason};
use crate::pipeline::IdCollision;
use crate::simulate::BoxSizeError;
use crate::train::BatchMemoryError;
use crate::train::checkpoint::SettingConflict;

/// Returns advice for an error that ends a command.
pub fn get_error_hint(error: &Error) -> Option<&'static str> {
    if error.is::<IdCollision>() {
        return Some("write to another directory with -o, give ids in a manifest, or add --rescreen to replace it");
    }
    if let Some(box_error) = error.downcast_ref() {
        return Some(match box_error {
            BoxSizeError::TooSmall { .. } => "raise --box or --voxel-size",
            BoxSizeError::TooLarge { .. } => "raise --voxel-size",
        });
    }
    Some(match error.kind() {
        _ if error.is::<BatchMemoryError>() => "lower --batch or --side",
        _ if error.is::<SettingConflict>() => "give the same options, or another --output",
        ErrorKind::ConfigConflict => {
            "write to another directory with -o, or add --rescreen to change this directory's model or settings"
        }
        ErrorKind::ForeignFile => "move the file, or choose another output with -o",
        ErrorKind::Device => "--device cpu needs no GPU",
        ErrorKind::Cache => "free some space, or choose another directory with --cache",
        ErrorKind::HostUnavailable => "check the network and the URLs; the same command resumes",
        _ => return None,
    })
}

/// Returns advice for an entry whose `cause` column is `cause`.
pub fn get_entry_hint(cause: &str) -> Option<&'static str> {
    let hints = [
        (ErrorKind::OutOfMemory, "raise --memory; if the GPU is too small, use --device auto"),
        (ErrorKind::MissingStructure, "check the manifest's structure column, or --structure"),
        (ErrorKind::Skipped(SkipReason::CoarseVoxels), "if the header is wrong, give voxel_size or --voxel-size"),
    ];
    hints.into_iter().find(|(kind, _)| kind.get_cause() == Some(cause)).map(|(_, hint)| hint)
}
