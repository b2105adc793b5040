//! Updating a stored result for a revised structure, without its map.

use crate::geometry::{Bounds, Point, Pose, Vector};
use crate::schema::rows::{ContactRow, MapGeometry, StructureStatus, TrueAntibody};
use crate::score::{MatchRule, match_poses};
use crate::store::EntryRecord;
use crate::truth::{Reference, Truth};

/// Returns `record` with the truth of `reference`, or `None` if only the map can show that this is valid.
///
/// The revised structure is taken to overlay the map if it retains every stored antibody and contact residue, and each
/// antibody that it adds coincides with a candidate.
pub fn refresh_truth(mut record: EntryRecord, reference: &Reference) -> Option<EntryRecord> {
    let overlay = record.entry.overlay.filter(|_| record.entry.structure_status == Some(StructureStatus::Ok))?;
    let map_bounds = compute_map_bounds(&record.entry.geometry)?;
    let truth = reference.assume_overlay(overlay, record.entry.excluded_copies.as_deref(), map_bounds)?;
    let get_poses = |antibodies: &[TrueAntibody]| antibodies.iter().map(|antibody| antibody.pose).collect::<Vec<_>>();
    let (stored_poses, revised_poses) = (get_poses(&record.truth), get_poses(&truth.antibodies));
    let candidate_poses = record.candidates.iter().map(|candidate| candidate.detection.pose);
    let known_poses: Vec<Pose> = candidate_poses.chain(stored_poses.iter().copied()).collect();
    let are_all_matched = |poses, targets| !match_poses(poses, targets, MatchRule::Independent).contains(&None);
    let is_consistent = are_all_matched(&stored_poses, &revised_poses)
        && are_all_matched(&revised_poses, &known_poses)
        && record.contacts.iter().all(|contact| has_contact_residue(&truth, contact));
    if !is_consistent {
        return None;
    }
    for detection in record.candidates.iter_mut().map(|candidate| &mut candidate.detection) {
        detection.model_distance = Some(truth.compute_model_distance(detection.pose.translation.vector.into()));
        detection.model_overlap = Some(truth.compute_model_overlap(detection.kind, &detection.pose));
    }
    Some(EntryRecord { truth: truth.antibodies, ..record })
}

fn compute_map_bounds(geometry: &MapGeometry) -> Option<Bounds> {
    let min = Point::new(geometry.origin_x?, geometry.origin_y?, geometry.origin_z?);
    let box_size = Vector::from([geometry.box_x?, geometry.box_y?, geometry.box_z?].map(f64::from));
    let voxel_size = Vector::new(geometry.voxel_x?, geometry.voxel_y?, geometry.voxel_z?);
    Some(Bounds { min, max: min + box_size.component_mul(&voxel_size) })
}

fn has_contact_residue(truth: &Truth, contact: &ContactRow) -> bool {
    let chains = truth.iter_antigen_chains().filter(|(chain, ..)| chain.name == contact.chain);
    chains.flat_map(|(chain, ..)| &chain.labels).any(|label| {
        i64::from(label.number) == contact.residue_number && label.name() == contact.residue_name.as_bytes()
    })
}
