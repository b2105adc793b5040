//! Differences between two results of one entry.

use std::collections::BTreeMap;

use crate::geometry::{Kind, Pose, compute_pose_error};
use crate::schema::history::ChangeType;
use crate::schema::rows::{DetectionRow, Keyed};
use crate::score::{MatchRule, match_poses};

/// A detection has moved if its centre or its orientation changed by more than this.
const MAX_SHIFT_ANGSTROM: f64 = 2.0;
const MAX_ROTATION_DEGREES: f64 = 20.0;

/// A detection that was gained, was lost or has moved.
pub struct DetectionDifference<'a> {
    pub change: ChangeType,
    pub kind: Kind,
    pub before: Option<&'a DetectionRow>,
    pub after: Option<&'a DetectionRow>,
}

/// Groups `detections` by entry id.
pub fn group_detections(
    detections: impl IntoIterator<Item = Keyed<DetectionRow>>,
) -> BTreeMap<String, Vec<DetectionRow>> {
    let mut groups: BTreeMap<String, Vec<DetectionRow>> = BTreeMap::new();
    detections.into_iter().for_each(|Keyed { id, row }| groups.entry(id).or_default().push(row));
    groups
}

/// Returns whether `detection` counts as found.
pub fn is_found(detection: &Keyed<DetectionRow>) -> bool {
    detection.row.forced != Some(true)
}

/// Returns, for each of `placements`, the index of the detection of the same kind that it matches one-to-one.
pub fn match_detections(placements: &[(Kind, Pose)], detections: &[DetectionRow]) -> Vec<Option<usize>> {
    let mut matches = vec![None; placements.len()];
    for kind in placements.iter().map(|(kind, _)| *kind).collect::<std::collections::BTreeSet<_>>() {
        let sources = placements.iter().enumerate().filter(|(_, placement)| placement.0 == kind);
        let (source_indices, source_poses): (Vec<_>, Vec<_>) = sources.map(|(index, (_, pose))| (index, *pose)).unzip();
        let targets = detections.iter().enumerate().filter(|(_, detection)| detection.kind == kind);
        let (target_indices, target_poses): (Vec<_>, Vec<_>) = targets.map(|(index, row)| (index, row.pose)).unzip();
        for (index, target) in
            source_indices.into_iter().zip(match_poses(&source_poses, &target_poses, MatchRule::Optimal))
        {
            matches[index] = target.map(|target| target_indices[target]);
        }
    }
    matches
}

/// Returns the lost and moved detections of `before`, and then the gained detections of `after`.
pub fn list_differences<'a>(before: &'a [DetectionRow], after: &'a [DetectionRow]) -> Vec<DetectionDifference<'a>> {
    if before == after {
        return Vec::new();
    }
    let placements: Vec<_> = before.iter().map(|detection| (detection.kind, detection.pose)).collect();
    let matches = match_detections(&placements, after);
    let mut differences = Vec::new();
    for (earlier, later) in before.iter().zip(matches.iter().map(|index| index.map(|index| &after[index]))) {
        let change = match later.map(|later| compute_pose_error(&earlier.pose, &later.pose)) {
            None => ChangeType::Lost,
            Some((distance, angle)) if distance > MAX_SHIFT_ANGSTROM || angle > MAX_ROTATION_DEGREES => {
                ChangeType::Moved
            }
            Some(_) => continue,
        };
        differences.push(DetectionDifference { change, kind: earlier.kind, before: Some(earlier), after: later });
    }
    for (_, later) in after.iter().enumerate().filter(|(index, _)| !matches.contains(&Some(*index))) {
        differences.push(DetectionDifference {
            change: ChangeType::Gained,
            kind: later.kind,
            before: None,
            after: Some(later),
        });
    }
    differences
}

impl DetectionDifference<'_> {
    /// Returns descriptions of the detection before and after.
    pub fn format_sides(&self) -> [Option<String>; 2] {
        let [before, mut after] = [self.before, self.after].map(|detection| {
            let DetectionRow { score, pose, .. } = detection?;
            let [x, y, z] = <[f64; 3]>::from(pose.translation);
            Some(format!("score {score:.2} at {x:.1}, {y:.1}, {z:.1}"))
        });
        if let (Some(earlier), Some(later), Some(text)) = (self.before, self.after, &mut after) {
            let (distance, angle) = compute_pose_error(&earlier.pose, &later.pose);
            *text += &format!(" (by {distance:.1} Å and {angle:.0}°)");
        }
        [before, after]
    }
}
