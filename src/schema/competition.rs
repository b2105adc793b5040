//! The row types of `antigens`, `competition` and `bins`.

use std::sync::Arc;

use super::codec::row;
use crate::geometry::Point;
use crate::structure::get_one_letter_code;

/// The sequence identity from which two chains are one antigen, unless the user sets another.
pub const DEFAULT_MIN_IDENTITY: f32 = 0.8;

row! {
    /// A row of `antigens`, without its entry's id: one copy of a protein chain near a detection.
    pub struct AntigenRow {
        /// The name of the chain, as in `contacts`.
        chain: String => "chain",
        /// The symmetry operator or the number of the docked copy; null for deposited coordinates.
        copy: Option<String> => "copy",
        /// The one-letter codes of the modelled amino acids.
        sequence: String => "sequence",
        /// The author's number of each residue.
        residue_numbers: Vec<i32> => "residue_numbers",
        /// The insertion code of each residue, or a space; null if no residue has one.
        insertion_codes: Option<String> => "insertion_codes",
        /// The x, y and z of each residue's Cα atom in the map frame, in Å.
        ca_positions: Vec<f32> => "ca_positions",
    }
}

impl AntigenRow {
    /// Returns whether every column has one value for each residue of `sequence`.
    pub fn has_consistent_lengths(&self) -> bool {
        let length = self.sequence.len();
        self.residue_numbers.len() == length
            && self.ca_positions.len() == 3 * length
            && self.insertion_codes.as_ref().is_none_or(|codes| codes.len() == length)
    }

    /// Returns the position of the Cα atom of the residue at `index`.
    pub fn get_ca_position(&self, index: usize) -> Point {
        Point::from([0, 1, 2].map(|axis| f64::from(self.ca_positions[3 * index + axis])))
    }

    /// Returns the index of the residue with the author's `number` and `insertion_code`. A ligand may have the number of
    /// an amino acid, so `name` must not contradict the sequence.
    pub fn find_residue(&self, number: i64, insertion_code: Option<&str>, name: &str) -> Option<usize> {
        let get_code = |index: usize| self.insertion_codes.as_ref()?.get(index..=index).filter(|code| *code != " ");
        let letter = get_one_letter_code(name.as_bytes());
        (self.sequence.bytes().zip(&self.residue_numbers).enumerate()).position(|(index, (actual, &actual_number))| {
            i64::from(actual_number) == number && get_code(index) == insertion_code && actual == letter
        })
    }
}

row! {
    /// A row of `competition`: two detections on one antigen. Its strings are shared, because it has millions of rows.
    pub struct CompetitionRow {
        /// The name of the antigen, as in `bins`.
        antigen: Arc<str> => "antigen",
        /// The entry of the first detection.
        id_a: Arc<str> => "id_a",
        /// The `rank` of the first detection.
        rank_a: u32 => "rank_a",
        /// The entry of the second detection.
        id_b: Arc<str> => "id_b",
        /// The `rank` of the second detection.
        rank_b: u32 => "rank_b",
        /// The result of comparing them.
        measures: PairMeasures => "",
    }
}

row! {
    /// How two antibodies on one antigen relate. The optional fields are null if the antigens cannot be superposed.
    #[derive(Copy)]
    pub struct PairMeasures {
        /// Whether they cannot bind at once.
        competes: Option<bool> => "competes",
        /// The volume that their variable domains share, as a fraction of the smaller one's.
        steric_overlap: Option<f32> => "steric_overlap",
        /// The residues that both touch, as a fraction of the smaller epitope.
        shared_epitope: f32 => "shared_epitope",
        /// The angle between their directions of approach, in degrees.
        approach_angle: Option<f32> => "approach_angle",
        /// The Cα RMSD of the superposed binding site, in Å.
        site_rmsd: Option<f32> => "site_rmsd",
    }
}

row! {
    /// A row of `bins`: a detection with an epitope.
    pub struct BinRow {
        /// The id of the entry.
        id: String => "id",
        /// The `rank` of the detection.
        rank: u32 => "rank",
        /// The number of its bin, from 1. Every two antibodies in a bin compete.
        bin: u32 => "bin",
        /// The antigen that has most of its contacts, named `ID:CHAIN` after the antigen's longest chain.
        antigen: String => "antigen",
        /// The chain of this entry that has most of its contacts.
        chain: String => "chain",
        /// The sequence identity of that chain to the antigen, from 0 to 1.
        identity: f32 => "identity",
    }
}
