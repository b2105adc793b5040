//! Rollback of a directory to an earlier model or earlier settings.

use super::changes::record_changes;
use crate::error::Result;
use crate::pipeline::artifacts::ArtifactWriter;
use crate::pipeline::rescore::rescore;
use crate::store::{ResultStore, RunConfig};

/// Restores an earlier configuration with its results and their files, and reads no map. Returns the configuration and
/// the number of restored entries. `setup_id` is as in [`ResultStore::read_superseded`].
pub fn roll_back_results(store: &ResultStore, setup_id: Option<&str>) -> Result<(RunConfig, usize)> {
    record_changes(store)?;
    let files = ArtifactWriter::new(store.get_root(), None);
    // Resolving the id first leaves the directory unchanged if there is no such configuration.
    let setup_id = store.read_superseded(setup_id, |config, _| Ok(config.id.clone()))?;
    files.retain_result_files(store)?;
    // The files are removed first, so that a kill cannot leave the files of one result beside the rows of another.
    let (config, revisions) =
        store.restore_superseded(Some(&setup_id), |ids| ids.iter().try_for_each(|id| files.remove_entry_files(id)))?;
    revisions.iter().try_for_each(|(id, &revision)| files.restore_result_files(id, revision))?;
    rescore(store)?;
    record_changes(store)?;
    Ok((config, revisions.len()))
}
