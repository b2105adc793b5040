//! Change detection in a local mirror, whose listing has no metadata.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::change_detection::is_same_version_scheme;
use super::shard::Shard;
use super::stored::{EntryIndex, StoredEntry};
use crate::archive::{Archive, EmdbMetadata, Listing, Requirement};
use crate::schema::ids::EmdbId;
use crate::store::EntryStatus;

/// How the files of a stored entry compare with its row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MirrorChange {
    /// The map or the header was modified.
    Modified,
    /// The row has no comparable version, because it is from a server or from an earlier release.
    Unknown,
}

/// Fills `listing` from the headers that are new or modified, removes the stored entries that EMDB no longer lists,
/// and returns the changes of the other stored entries in `shard`.
pub fn inspect_mirror(
    archive: &Archive,
    listing: &mut Listing,
    index: &EntryIndex,
    shard: Shard,
) -> HashMap<EmdbId, MirrorChange> {
    let released_ids = listing.released_ids.as_ref();
    let changes = listing.entries.par_iter_mut().filter_map(|(id, metadata)| {
        let name = Some(id.to_string()).filter(|name| shard.contains_id(name))?;
        let stored = index.get(&name);
        let is_header_current = stored.is_some_and(|stored| {
            stored.summary.status != EntryStatus::Obsolete && stored.header_version == archive.locate_header(id).1
        });
        if !is_header_current {
            // The resolve stage reports an unreadable header.
            *metadata = archive.fetch_header(id).unwrap_or_default();
        }
        Some((*id, find_change(archive, id, metadata, stored?)?))
    });
    let changes = changes.collect();
    listing.entries.retain(|id, metadata| {
        metadata.is_obsolete()
            || index.get(&id.to_string()).is_none_or(|stored| is_released(id, metadata, stored, released_ids))
    });
    changes
}

/// Without `rsync --delete`, a withdrawn entry remains in a mirror, and its header still says that it is released.
fn is_released(
    id: &EmdbId,
    header: &EmdbMetadata,
    stored: &StoredEntry,
    released_ids: Option<&HashSet<EmdbId>>,
) -> bool {
    match released_ids {
        Some(released_ids) => released_ids.contains(id),
        None => stored.summary.status != EntryStatus::Obsolete || header.updated > stored.updated,
    }
}

fn find_change(archive: &Archive, id: &EmdbId, header: &EmdbMetadata, stored: &StoredEntry) -> Option<MirrorChange> {
    let stored_version = stored.last_attempt.as_ref()?.inputs.map_version.as_deref();
    // An entry that was skipped because of its metadata has no map version.
    if (stored.has_failed() || stored_version.is_some())
        && let Ok(version) = archive.fetch_version(&archive.locate_map(id), Requirement::Optional)
        && version.as_deref() != stored_version
    {
        let is_comparable = version.zip(stored_version).is_none_or(|(new, old)| is_same_version_scheme(&new, old));
        return Some(if is_comparable { MirrorChange::Modified } else { MirrorChange::Unknown });
    }
    // A failed attempt may leave the old header version in the row, which must not reset its retry limit every night.
    let is_comparable = stored.header_version.is_some() && !stored.has_failed();
    let is_header_new = header.header_version.is_some() && header.header_version != stored.header_version;
    is_header_new.then_some(if is_comparable { MirrorChange::Modified } else { MirrorChange::Unknown })
}
