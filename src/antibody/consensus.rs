//! Computation of the templates from a set of structures.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::backbone::{add_beta_carbon, compute_consensus_backbone};
use super::domain::{Domain, find_domains};
use super::profile::Profile;
use super::recognize::{Antibody, FrameworkAnchors, recognize_antibodies};
use crate::error::{Classify, Context, Error, ErrorKind, Mismatch, Result, bail, ensure, format_error};
use crate::geometry::superpose::{PointPair, superpose_pairs};
use crate::geometry::{Kind, Point, Volume};
use crate::numeric::interpolate::splat_trilinear;
use crate::structure::Structure;
use crate::template::{BackboneResidue, ChainType, Template, TemplateSet};

/// Antibodies with a larger framework RMSD from the consensus are excluded from it.
const MAX_EXAMPLE_RMSD_ANGSTROM: f64 = 1.2;
/// The first iteration superposes on the frame's few atoms only, and the third has converged.
const ITERATION_COUNT: usize = 3;

/// The template frame, as the Cα positions of a few conserved residues.
pub struct TemplateFrame(FrameworkAnchors);

impl TemplateFrame {
    /// Reads a tab-separated table of `kind`, `domain` (VH or VL), `imgt_residue` (`Cys23`), `x`, `y` and `z`.
    pub fn read(path: &Path) -> Result<TemplateFrame> {
        let convert_csv_error = |error| Error::new(ErrorKind::InvalidArgument, error);
        let parse_table = || -> Result<TemplateFrame> {
            let mut by_kind = [Vec::new(), Vec::new()];
            for row in
                csv::ReaderBuilder::new().delimiter(b'\t').from_path(path).map_err(convert_csv_error)?.deserialize()
            {
                let (kind, domain, residue, x, y, z): (Kind, String, String, f64, f64, f64) =
                    row.map_err(convert_csv_error)?;
                ensure!(kind.is_antibody(), InvalidArgument, Mismatch::new("kind", "fv or vhh", kind.name()));
                let role = match domain.as_str() {
                    "VH" => ChainType::Heavy,
                    "VL" => ChainType::Light,
                    _ => bail!(InvalidArgument, Mismatch::new("domain", "VH or VL", domain)),
                };
                let imgt_number = residue.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0);
                let column = Profile::for_role(role).find_conserved_column(role, imgt_number);
                let column = column.ok_or_else(|| {
                    format_error!(InvalidArgument, Mismatch::new("imgt_residue", "23, 41, 104, 118 or 122", &residue))
                })?;
                ensure!(
                    [x, y, z].iter().all(|v| v.is_finite()),
                    InvalidArgument,
                    "the position of {residue} is not finite"
                );
                by_kind[kind.get_output_index()].push((role, column, Point::new(x, y, z)));
            }
            Ok(TemplateFrame(FrameworkAnchors { by_kind, min_residue_count: 4 }))
        };
        parse_table().with_context(|| format!("cannot read the frame {}", path.display()))
    }

    /// Superposes `backbone` on the frame's atoms.
    fn align_backbone(&self, kind: Kind, backbone: &mut [BackboneResidue]) {
        let find_residue = |role, column| backbone.iter().find(|r| r.chain_type == role && r.column == Some(column));
        let anchors = self.0.by_kind[kind.get_output_index()].iter();
        let pairs: Vec<PointPair> = anchors
            .filter_map(|&(role, column, position)| Some((find_residue(role, column)?.ca(), position)))
            .collect();
        let transform = superpose_pairs(&pairs);
        backbone.iter_mut().flat_map(|residue| &mut residue.atoms).for_each(|atom| *atom = transform * *atom);
    }
}

/// Returns the templates, and the number of antibodies averaged in each. A structure contributes at most one antibody
/// of each kind, so that crystallographic copies count once.
pub fn compute_templates(files: &[PathBuf], frame: &TemplateFrame) -> Result<(TemplateSet, [usize; 2])> {
    let read_entry = |path: &PathBuf| -> Result<Option<(Structure, Vec<Domain>)>> {
        let structure = Structure::read(path)?;
        let found = find_domains(&structure, &ChainType::ALL);
        Ok((!found.is_empty()).then_some((structure, found)))
    };
    let entries: Vec<_> = files.par_iter().filter_map(|path| read_entry(path).transpose()).collect::<Result<_>>()?;
    let select_examples = |anchors: &FrameworkAnchors| {
        let found: Vec<_> =
            entries.par_iter().map(|(structure, found)| recognize_antibodies(structure, found, anchors)).collect();
        Kind::ALL.map(|kind| -> Vec<(&Structure, Antibody)> {
            let is_typical =
                |antibody: &&Antibody| antibody.kind == kind && antibody.core_rmsd < MAX_EXAMPLE_RMSD_ANGSTROM;
            let find_first_typical =
                |(entry, found): (_, &Vec<Antibody>)| Some((entry, found.iter().find(is_typical)?.clone()));
            entries.iter().map(|entry| &entry.0).zip(&found).filter_map(find_first_typical).collect()
        })
    };

    let mut examples = select_examples(&frame.0);
    let column_counts = ChainType::ALL.map(|role| Profile::for_role(role).columns.len());
    let mut backbones = [Vec::new(), Vec::new()];
    for _ in 0..ITERATION_COUNT {
        for kind in Kind::ALL {
            let example_backbones: Vec<_> = examples[kind.get_output_index()]
                .iter()
                .map(|(structure, found)| extract_backbone(structure, found))
                .collect();
            let describe_error =
                || format!("no structure contains a complete, typical {}; add more structures", kind.name());
            backbones[kind.get_output_index()] = compute_consensus_backbone(&example_backbones, &column_counts)
                .or_kind(ErrorKind::InvalidDataset, describe_error)?;
            frame.align_backbone(kind, &mut backbones[kind.get_output_index()]);
        }
        examples = select_examples(&FrameworkAnchors::from_backbones(backbones.each_ref().map(Vec::as_slice)));
    }
    let create_template = |kind: Kind| Template {
        density: compute_mean_density(&examples[kind.get_output_index()]),
        origin: Template::get_standard_origin(),
        backbone: std::mem::take(&mut backbones[kind.get_output_index()]),
        alignments: Vec::new(),
    };
    let classes = Kind::ALL.into_iter().zip(Kind::ALL.map(create_template)).collect();
    Ok((TemplateSet::new(classes)?, examples.map(|examples| examples.len())))
}

/// Returns the residues of `antibody` that have all backbone atoms, in the template frame.
pub(super) fn extract_backbone(structure: &Structure, antibody: &Antibody) -> Vec<BackboneResidue> {
    let convert_residue = |domain: &Domain, index: usize| {
        let chain = &structure.chains[domain.chain];
        let residue = &chain.residues[index];
        let find_atom = |name: &str| {
            let atom = chain.atoms[residue.atoms.clone()].iter().find(|atom| atom.name() == name.as_bytes())?;
            Some(antibody.pose.inverse_transform_point(&atom.position()))
        };
        Some(BackboneResidue {
            chain_type: domain.chain_type,
            column: domain.columns.iter().position(|&aligned| aligned == Some(index)),
            letter: residue.letter,
            atoms: add_beta_carbon([find_atom("N")?, find_atom("CA")?, find_atom("C")?, find_atom("O")?]),
        })
    };
    antibody
        .domains()
        .flat_map(|domain| domain.residues.clone().filter_map(move |i| convert_residue(domain, i)))
        .collect()
}

pub(super) fn compute_mean_density(examples: &[(&Structure, Antibody)]) -> Volume {
    let (mut density, origin) = (Volume::zeros([Template::EDGE_LENGTH; 3]), Template::get_standard_origin());
    for (structure, antibody) in examples {
        for atom in antibody.domains().flat_map(|domain| domain.get_atoms(structure)) {
            let position = (antibody.pose.inverse_transform_point(&atom.position()) - origin) / Template::VOXEL_SIZE;
            splat_trilinear(&mut density, position.into(), 1.0 / examples.len() as f32);
        }
    }
    density
}
