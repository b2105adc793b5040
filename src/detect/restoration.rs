//! Repeats the corrections of an earlier result on its map, without running a network.

use super::prepared::PreparedMap;

/// The corrections that a result records, apart from the replacement of a fill value, which is always repeated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StoredCorrections {
    /// Whether the sections were reversed along z.
    pub is_mirrored: bool,
    /// Whether the density was negated.
    pub is_inverted: bool,
    /// The number of bright artefacts that were removed.
    pub artefact_count: u32,
    /// The voxel size in Å that replaced the header's.
    pub voxel_size: Option<f64>,
}

impl PreparedMap {
    /// Returns the map that stored poses refer to, or `None` if `corrections` are not possible for this map.
    pub fn restore_corrections(mut self, corrections: &StoredCorrections) -> Option<PreparedMap> {
        let apply_corrections = |mut map: PreparedMap| {
            for _ in 0..corrections.artefact_count {
                map = map.remove_artefact()?.0;
            }
            if map.corrections.is_inverted != corrections.is_inverted {
                return None;
            }
            if let Some(voxel_size) = corrections.voxel_size {
                map = map.rescale(voxel_size)?;
            }
            if corrections.is_mirrored { map.flip_z() } else { Some(map) }
        };
        let uninverted = self.uninverted.take();
        apply_corrections(self).or_else(|| apply_corrections(*uninverted?))
    }
}
