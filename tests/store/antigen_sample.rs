//! Synthetic antigens with antibodies at chosen directions.

use std::f64::consts::TAU;

use crai_batch::geometry::{Kind, Point, Pose, Vector, create_pose, rotate_about_z, rotate_z_to};
use crai_batch::schema::competition::AntigenRow;
use crai_batch::schema::rows::ContactRow;
use crai_batch::store::EntryRecord;
use rand::prelude::*;
use rand_distr::{Distribution, UnitBall};

use super::sample::create_screened_record;

const LETTERS: &[u8; 10] = b"DEFHIKLNST";
const NAMES: [&str; 10] = ["ASP", "GLU", "PHE", "HIS", "ILE", "LYS", "LEU", "ASN", "SER", "THR"];
const RESIDUE_VOLUME: f64 = 135.0;
pub const EPITOPE_SIZE: usize = 16;

/// Residues at random positions in a ball around the origin.
#[derive(Clone)]
pub struct Protein {
    /// The author's number, the index into `LETTERS` and the position of each residue.
    pub residues: Vec<(i32, usize, Point)>,
    pub radius: f64,
}

/// An antibody that approaches the protomer with the given index from the given direction, in that protomer's frame.
pub type Approach = (usize, [f64; 3]);

impl Protein {
    pub fn generate(length: usize, rng: &mut StdRng) -> Protein {
        let radius = (1.5 * RESIDUE_VOLUME * length as f64 / TAU).cbrt();
        let generate_residue = |number| {
            let position: [f64; 3] = UnitBall.sample(rng);
            (number, rng.random_range(0..LETTERS.len()), Point::from(position) * radius)
        };
        Protein { residues: (1..=length as i32).map(generate_residue).collect(), radius }
    }

    /// Returns a model with the residues whose numbers satisfy `is_modelled`, numbered higher by `offset`. It has 0.3 Å
    /// of noise, and each residue is mutated with `mutation_rate`.
    pub fn create_model(
        &self,
        is_modelled: impl Fn(i32) -> bool,
        offset: i32,
        mutation_rate: f64,
        rng: &mut StdRng,
    ) -> Protein {
        let residues =
            self.residues.iter().filter(|residue| is_modelled(residue.0)).map(|&(number, letter, position)| {
                let letter = (letter + usize::from(rng.random_bool(mutation_rate))) % LETTERS.len();
                (number + offset, letter, position + Vector::from_fn(|_, _| rng.random_range(-0.3..0.3)))
            });
        Protein { residues: residues.collect(), radius: self.radius }
    }

    /// Returns an entry with a ring of one protomer for each of `chain_names`, in a random frame, with an Fv at each of
    /// `approaches`. In a protomer's frame, +x points away from the ring's axis, which is z.
    pub fn create_record(&self, id: &str, chain_names: &str, approaches: &[Approach], rng: &mut StdRng) -> EntryRecord {
        let frame =
            create_pose([(); 3].map(|()| rng.random_range(0.0..200.0)), [(); 4].map(|()| rng.random_range(-1.0..1.0)));
        let get_protomer_pose = |index: usize| {
            frame
                * rotate_about_z(TAU * index as f64 / chain_names.len() as f64)
                * Pose::translation(1.15 * self.radius, 0.0, 0.0)
        };
        let mut record = create_screened_record(id, 3.0, &vec![(Kind::Fv, 0.9); approaches.len()]);
        for (index, name) in chain_names.chars().enumerate() {
            let pose = get_protomer_pose(index);
            let coordinates = self.residues.iter().flat_map(|residue| <[f64; 3]>::from(pose * residue.2));
            record.antigens.push(AntigenRow {
                chain: name.into(),
                copy: None,
                sequence: self.residues.iter().map(|residue| char::from(LETTERS[residue.1])).collect(),
                residue_numbers: self.residues.iter().map(|residue| residue.0).collect(),
                insertion_codes: None,
                ca_positions: coordinates.map(|x| ((x * 10.0).round() / 10.0) as f32).collect(),
            });
        }
        for (candidate, &(protomer, direction)) in record.candidates.iter_mut().zip(approaches) {
            let direction = Vector::from(direction).normalize();
            let local_pose = Pose::from_parts((direction * (self.radius + 22.0)).into(), rotate_z_to(-direction));
            candidate.detection.pose = get_protomer_pose(protomer) * local_pose;
            let mut residues = self.residues.clone();
            residues.sort_by_cached_key(|residue| (1e3 * (residue.2.coords - direction * self.radius).norm()) as u32);
            record.contacts.extend(residues[..EPITOPE_SIZE].iter().map(|&(number, letter, _)| ContactRow {
                rank: candidate.detection.rank,
                chain: record.antigens[protomer].chain.clone(),
                copy: None,
                residue_number: number.into(),
                insertion_code: None,
                residue_name: NAMES[letter].into(),
                distance: 4.0,
            }));
        }
        record
    }
}
