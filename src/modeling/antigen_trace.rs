//! The sequences and Cα traces of the antigen, from which entries are later compared without their structures.

use super::contacts::AntigenChain;
use crate::geometry::{Bounds, Kind, Point, Pose};
use crate::schema::competition::AntigenRow;

/// An antibody on a chain that is farther than this from a detection's centre cannot overlap that detection.
const MAX_DISTANCE_ANGSTROM: f64 = 70.0;
/// Positions are rounded to 0.1 Å, which lets Parquet's dictionary encoding store each in about 12 bits.
const STEPS_PER_ANGSTROM: f64 = 10.0;

/// Returns a row for each protein chain in `chains` that is near one of `detections`.
pub(super) fn trace_antigen_chains(chains: &[AntigenChain], detections: &[(Kind, Pose)]) -> Vec<AntigenRow> {
    let is_near = |AntigenChain { chain, bounds: Bounds { min, max }, pose, .. }: &&AntigenChain| {
        detections.iter().any(|(_, detection)| {
            let centre = pose.inverse_transform_point(&detection.translation.vector.into());
            let is_within_range = |point: &Point| (point - centre).norm_squared() < MAX_DISTANCE_ANGSTROM.powi(2);
            is_within_range(&centre.sup(min).inf(max)) && chain.residues.iter().any(|row| is_within_range(&row.ca))
        })
    };
    chains.iter().filter(is_near).map(trace_chain).collect()
}

fn trace_chain(AntigenChain { chain, pose, copy, .. }: &AntigenChain) -> AntigenRow {
    let get_label =
        |first_atom| &chain.labels[chain.labels.partition_point(|label| label.first_atom <= first_atom) - 1];
    let labels: Vec<_> = chain.residues.iter().map(|residue| get_label(residue.atoms.start)).collect();
    let insertion_codes: String =
        labels.iter().map(|label| label.insertion_code.filter(u8::is_ascii).map_or(' ', char::from)).collect();
    let coordinates = chain.residues.iter().flat_map(|residue| <[f64; 3]>::from(pose * residue.ca));
    AntigenRow {
        chain: chain.name.clone(),
        copy: copy.clone(),
        sequence: chain.residues.iter().map(|residue| char::from(residue.letter)).collect(),
        residue_numbers: labels.iter().map(|label| label.number).collect(),
        insertion_codes: (!insertion_codes.trim().is_empty()).then_some(insertion_codes),
        ca_positions: coordinates.map(|x| ((x * STEPS_PER_ANGSTROM).round() / STEPS_PER_ANGSTROM) as f32).collect(),
    }
}
