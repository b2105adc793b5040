//! Representative κ and λ constant domains, with the poses that they take relative to the Fv.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::constant::ConstantDomains;
use super::recognize::find_antibodies;
use crate::error::{Classify, ErrorKind, Result};
use crate::geometry::{Point, Pose, create_pose};
use crate::structure::{Chain, Structure, StructureFormat, write_structure};

/// Every example is within this RMSD of one elbow pose, unless it is an isolated outlier.
const CLUSTER_RADIUS_ANGSTROM: f64 = 4.0;
/// The representative is chosen among this many examples with the most residues.
const CANDIDATE_COUNT: usize = 60;

/// The constant domains of one representative Fab, in the frame of the Fv template.
pub struct ConstantTemplate {
    /// CH1 and CL, with all heavy atoms.
    pub chains: [Chain; 2],
    /// Their alignment to the constant domain profile.
    pub domains: ConstantDomains,
    /// Transforms of `chains` that cover the observed elbow conformations, most common first.
    pub elbow_poses: Vec<Pose>,
}

/// One template in the JSON file.
#[derive(Serialize, Deserialize)]
struct TemplateRecord {
    #[serde(rename = "source")]
    source_file_name: String,
    #[serde(rename = "examples")]
    example_count: usize,
    /// Translations, and quaternions in the order w, x, y, z.
    #[serde(rename = "elbow_poses")]
    elbow_poses: Vec<([f32; 3], [f32; 4])>,
    #[serde(rename = "mmcif")]
    mmcif: String,
}

impl ConstantTemplate {
    /// The JSON file that is compiled into the library.
    pub const BUNDLED_FILE: &str = include_str!("../../assets/constant_domains.json");

    /// Returns the bundled κ and λ templates.
    pub fn get_bundled() -> &'static [ConstantTemplate] {
        static BUNDLED: LazyLock<Vec<ConstantTemplate>> = LazyLock::new(|| {
            let records: Vec<TemplateRecord> =
                serde_json::from_str(ConstantTemplate::BUNDLED_FILE).expect("the bundled file is valid JSON");
            records.iter().map(|record| parse_record(record).expect("the bundled template is valid")).collect()
        });
        &BUNDLED
    }
}

fn parse_record(record: &TemplateRecord) -> Option<ConstantTemplate> {
    let chains: [Chain; 2] = Structure::from_bytes(record.mmcif.as_bytes()).ok()?.chains.try_into().ok()?;
    let domains = ConstantDomains::find_in_chains([(&chains[0], 0), (&chains[1], 0)])?;
    let poses =
        record.elbow_poses.iter().map(|(centre, rotation)| create_pose(centre.map(f64::from), rotation.map(f64::from)));
    Some(ConstantTemplate { chains, domains, elbow_poses: poses.collect() })
}

/// The constant domains of one deposited Fab, in the frame of the Fv template.
struct Example {
    file_name: String,
    chains: [Chain; 2],
    domains: ConstantDomains,
}

/// Computes the templates from the first Fab of each of `files`, and returns the content of their JSON file.
pub fn compute_constant_templates(files: &[PathBuf]) -> Result<String> {
    let examples: Vec<Example> =
        files.par_iter().filter_map(|path| read_example(path).transpose()).collect::<Result<_>>()?;
    let compute_for_type = |is_lambda: bool| {
        let selected: Vec<_> = examples.iter().filter(|example| example.domains.is_lambda == is_lambda).collect();
        compute_record(selected).or_kind(ErrorKind::InvalidDataset, || "the structures need both κ and λ Fabs")
    };
    let records = [compute_for_type(false)?, compute_for_type(true)?];
    serde_json::to_string(&records).or_kind(ErrorKind::Internal, || "failed to serialise the templates")
}

fn read_example(path: &Path) -> Result<Option<Example>> {
    let structure = Structure::read(path)?;
    Ok(find_antibodies(&structure).iter().find_map(|antibody| {
        let found = ConstantDomains::find_in_fab(&structure, antibody)?;
        let chain_indices = [antibody.heavy.chain, antibody.light.as_ref()?.chain];
        let chains = [0, 1].map(|index| {
            let chain = &structure.chains[chain_indices[index]];
            let atoms = chain.get_atom_range(found.residues[index].clone());
            let extracted = chain.transform_residues(|atom| atoms.contains(&atom).then(|| antibody.pose.inverse()));
            Chain { name: ["H", "L"][index].into(), ..extracted }
        });
        let domains = ConstantDomains::find_in_chains([(&chains[0], 0), (&chains[1], 0)])?;
        Some(Example { file_name: path.file_name()?.to_string_lossy().into_owned(), chains, domains })
    }))
}

fn compute_record(mut examples: Vec<&Example>) -> Option<TemplateRecord> {
    examples.sort_by_key(|example| std::cmp::Reverse(example.domains.pair_ca_atoms(&example.domains).len()));
    let sum_deviations = |candidate: &Example| -> f64 {
        examples.iter().filter_map(|example| Some(candidate.domains.superpose_on(&example.domains)?.1)).sum()
    };
    let candidates = examples.iter().take(CANDIDATE_COUNT).map(|candidate| (sum_deviations(candidate), candidate));
    let (_, medoid) = candidates.min_by(|a, b| a.0.total_cmp(&b.0))?;

    let points: Vec<Point> = medoid.chains.iter().flat_map(|chain| &chain.residues).step_by(8).map(|r| r.ca).collect();
    let is_close = |a: &Pose, b: &Pose| {
        let squared_error: f64 = points.iter().map(|point| (a * point - b * point).norm_squared()).sum();
        (squared_error / points.len() as f64).sqrt() < CLUSTER_RADIUS_ANGSTROM
    };
    let mut poses: Vec<Pose> =
        examples.iter().filter_map(|example| Some(medoid.domains.superpose_on(&example.domains)?.0)).collect();
    let mut elbow_poses = Vec::new();
    // Greedy cover: take the pose with the most neighbours, and remove those.
    while let Some((2.., centre)) =
        poses.iter().map(|a| (poses.iter().filter(|b| is_close(a, b)).count(), *a)).max_by_key(|&(count, _)| count)
    {
        poses.retain(|pose| !is_close(&centre, pose));
        let rotation = centre.rotation.cast::<f32>();
        elbow_poses
            .push((centre.translation.vector.cast::<f32>().into(), [rotation.w, rotation.i, rotation.j, rotation.k]));
    }
    let structure = Structure { chains: medoid.chains.to_vec(), operators: Vec::new() };
    let mmcif = String::from_utf8(write_structure(&structure, StructureFormat::Cif, None)).ok()?;
    Some(TemplateRecord {
        source_file_name: medoid.file_name.clone(),
        example_count: examples.len(),
        elbow_poses,
        mmcif,
    })
}
