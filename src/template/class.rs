//! A template in memory: its density and its backbone.

use crate::error::{Result, ensure};
use crate::geometry::{Kind, Point, Volume};

/// The chain type of a variable domain. For a custom class, these are the first and the second chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainType {
    /// VH or VHH.
    Heavy,
    /// Vκ or Vλ.
    Light,
}

impl ChainType {
    /// Both chain types.
    pub const ALL: [ChainType; 2] = [ChainType::Heavy, ChainType::Light];
}

/// Rows of one-letter amino acid codes, all of the same length. `-` is a gap.
pub type AlignedSequences = Vec<Vec<u8>>;

/// The consensus of a class in the template frame, which is centred on it. For an antibody, +z points to the CDRs.
#[derive(Clone, Debug)]
pub struct Template {
    /// The mean number of heavy atoms per voxel, unsmoothed, sampled at [`Template::VOXEL_SIZE`].
    pub density: Volume,
    /// The position of voxel 0 in Å, an integer number of voxels from the centre.
    pub origin: Point,
    /// The residues of the heavy domain, followed by those of the light domain if there is one.
    pub backbone: Vec<BackboneResidue>,
    /// For each chain of a custom class, the sequences of its members, by which further members are recognised.
    /// Empty for an antibody class.
    pub alignments: Vec<AlignedSequences>,
}

impl Template {
    /// The voxel size of [`Template::density`], in Å.
    pub const VOXEL_SIZE: f64 = 2.0;
    /// The number of voxels along each axis of [`Template::density`]. An Fv spans 27.
    pub const EDGE_LENGTH: usize = 36;
    /// The largest number of profile columns of one chain, because a file stores a column index in one byte.
    pub const MAX_COLUMN_COUNT: usize = 255;

    /// Returns the value of [`Template::origin`].
    pub fn get_standard_origin() -> Point {
        Point::from([-Template::VOXEL_SIZE * (Template::EDGE_LENGTH / 2) as f64; 3])
    }

    /// Checks the properties on which the fit and the recognition rely, because a template can come from a file.
    pub(super) fn validate(&self, kind: Kind) -> Result<()> {
        const MAX_ATOMS_PER_VOXEL: f32 = 8.0;
        let (name, Volume { size, data }) = (kind.name(), &self.density);
        ensure!(
            *size == [Template::EDGE_LENGTH; 3]
                && data.len() == Template::EDGE_LENGTH.pow(3)
                && data.iter().all(|value| (0.0..=MAX_ATOMS_PER_VOXEL).contains(value))
                && self.origin == Template::get_standard_origin(),
            InvalidModel,
            "the density of template `{name}` has an invalid shape, origin or value"
        );
        let is_valid_alignment = |sequences: &AlignedSequences| {
            !sequences.is_empty()
                && sequences[0].len() <= Template::MAX_COLUMN_COUNT
                && sequences.iter().flatten().all(|letter| matches!(letter, b'A'..=b'Z' | b'-'))
        };
        ensure!(
            self.alignments.is_empty() == kind.is_antibody() && self.alignments.iter().all(is_valid_alignment),
            InvalidModel,
            "the aligned sequences of template `{name}` are missing or invalid"
        );
        let is_valid_residue = |residue: &BackboneResidue| {
            let sequences = self.alignments.get(residue.chain_type as usize);
            let has_valid_column = sequences.is_some_and(|sequences| residue.column < Some(sequences[0].len()));
            (kind.is_antibody() || has_valid_column) && residue.atoms.iter().all(|atom| atom.coords.norm().is_finite())
        };
        ensure!(
            !self.backbone.is_empty() && self.backbone.iter().all(is_valid_residue),
            InvalidModel,
            "the backbone of template `{name}` is empty, or has an invalid column or position"
        );
        Ok(())
    }
}

/// One residue of a template's backbone.
#[derive(Clone, Debug)]
pub struct BackboneResidue {
    /// The chain type of the residue's domain.
    pub chain_type: ChainType,
    /// The column of the domain's sequence profile, or `None` for an insertion.
    pub column: Option<usize>,
    /// The one-letter amino acid code.
    pub letter: u8,
    /// The positions of [`BackboneResidue::ATOMS`]. Glycine has a virtual Cβ.
    pub atoms: [Point; 5],
}

impl BackboneResidue {
    /// The atom names, in the order of [`BackboneResidue::atoms`].
    pub const ATOMS: [&str; 5] = ["N", "CA", "C", "O", "CB"];

    /// Returns the position of the Cα atom.
    pub fn ca(&self) -> Point {
        self.atoms[1]
    }
}
