//! Tables of antibody poses, which label maps that have no structure.

use std::collections::BTreeMap;
use std::path::Path;

use super::cells::parse_number;
use super::table::Table;
use super::text::{decode_text, read_file};
use crate::error::{Classify, Context, ErrorKind, Result, ensure};
use crate::geometry::{Kind, Pose, create_pose};

const POSE_COLUMNS: [&str; 7] = ["x", "y", "z", "qw", "qx", "qy", "qz"];
/// The `kind` of a row that marks its map as antibody-free.
const NO_ANTIBODY_KIND: &str = "none";
/// The largest deviation of a quaternion's norm from 1. It allows for rounding to one decimal.
const MAX_NORM_ERROR: f64 = 0.1;

/// The antibodies of each entry id. An antibody-free map has an empty list.
pub type PosesById = BTreeMap<String, Vec<(Kind, Pose)>>;

/// Reads the table at `path`, which has the columns `id`, `kind`, `x`, `y`, `z`, `qw`, `qx`, `qy` and `qz`.
pub fn read_poses(path: &Path) -> Result<PosesById> {
    const KIND: ErrorKind = ErrorKind::InvalidManifest;
    let name = path.display().to_string();
    let bytes = read_file(path).context(&name)?;
    let text = decode_text(&bytes).context(&name)?;
    let table = Table::new(&name, path.parent().unwrap_or(path), &text)?;
    let header = table.find_header(&["qw"]).or_kind(KIND, || format!("{name} has no header with a `qw` column"))?;
    for column in ["id", "kind"].into_iter().chain(POSE_COLUMNS) {
        header.1.find_column(column).or_kind(KIND, || format!("{name} has no `{column}` column"))?;
    }
    let rows = table.parse_records(header, |header, record, _| {
        let (id, kind) = (header.get_cell(record, "id").to_owned(), header.get_cell(record, "kind").to_lowercase());
        if kind == NO_ANTIBODY_KIND {
            return Ok((id, None));
        }
        let kind = Kind::from_name(&kind)
            .filter(|kind| kind.is_antibody())
            .or_kind(KIND, || format!("the kind is `{kind}`, expected fv, vhh or none"))?;
        let [x, y, z, qw, qx, qy, qz] = POSE_COLUMNS
            .map(|column| parse_number(header.get_cell(record, column)).with_context(|| format!("column `{column}`")));
        let (centre, quaternion) = ([x?, y?, z?], [qw?, qx?, qy?, qz?]);
        let norm = quaternion.iter().map(|component| component * component).sum::<f64>().sqrt();
        ensure!(
            (norm - 1.0).abs() <= MAX_NORM_ERROR,
            InvalidManifest,
            "the quaternion's norm is {norm:.2}, expected 1"
        );
        Ok((id, Some((kind, create_pose(centre, quaternion)))))
    })?;
    let mut poses = PosesById::new();
    rows.into_iter().for_each(|(id, antibody)| poses.entry(id).or_default().extend(antibody));
    Ok(poses)
}
