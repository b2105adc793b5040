//! Recognises the later models of a PDB assembly file (`.pdb1`) as symmetry copies.
//!
//! Such a file stores each copy as a model. A copy superposes on earlier chains to within rounding error, which
//! distinguishes it from a member of an NMR ensemble or a trajectory.

use super::builder::ChainBuilder;
use crate::error::Result;
use crate::geometry::superpose::{PointPair, superpose_pairs};
use crate::structure::assembly::{Symmetry, is_identity};
use crate::structure::model::Chain;

const MAX_COPY_RMSD_ANGSTROM: f64 = 0.05;
/// Fewer atoms can superpose exactly by chance.
const MIN_PAIR_COUNT: usize = 10;
const MAX_PAIRS_PER_CHAIN: usize = 200;

/// Collects the models of a file.
#[derive(Default)]
pub(super) struct ModelCollector {
    /// The first model, followed by the chains that first appear in later ones.
    builder: ChainBuilder,
    model_count: usize,
    first_model_chain_count: usize,
    has_copies: bool,
}

impl ModelCollector {
    /// Adds the next `model`. Returns `false` if it is an alternative conformation, which ends reading.
    pub fn add_model(&mut self, model: ChainBuilder, symmetry: &mut Symmetry) -> Result<bool> {
        if model.is_empty() {
            return Ok(true);
        }
        self.model_count += 1;
        if self.model_count == 1 {
            (self.first_model_chain_count, self.builder) = (model.chains.len(), model);
            return Ok(true);
        }
        let (mut chain_indices, mut pairs, mut new_chains) = (Vec::new(), Vec::new(), Vec::new());
        for chain in model.chains {
            match self.builder.find_chain(&chain.name) {
                Some(index) => {
                    pairs.extend(sample_atom_pairs(&self.builder.chains[index], &chain));
                    chain_indices.push(index);
                }
                None => new_chains.push(chain),
            }
        }
        if !chain_indices.is_empty() {
            if pairs.len() < MIN_PAIR_COUNT {
                return Ok(false);
            }
            let transform = superpose_pairs(&pairs);
            let squared_error: f64 = pairs.iter().map(|(from, to)| (transform * from - to).norm_squared()).sum();
            if (squared_error / pairs.len() as f64).sqrt() > MAX_COPY_RMSD_ANGSTROM || is_identity(&transform) {
                return Ok(false);
            }
            chain_indices.sort_unstable();
            symmetry.add_copy(format!("model{}", self.model_count), transform, Some(chain_indices))?;
            self.has_copies = true;
        }
        new_chains.into_iter().try_for_each(|chain| self.builder.push_chain(chain))?;
        Ok(true)
    }

    /// Returns the first model, with the other models' new chains if the file is an assembly.
    pub fn finish(mut self) -> ChainBuilder {
        if !self.has_copies {
            self.builder.truncate(self.first_model_chain_count);
        }
        self.builder
    }
}

/// Pairs Cα atoms, because a ligand on a symmetry axis appears in only one copy. Without any, pairs all atoms.
fn sample_atom_pairs(original: &Chain, copy: &Chain) -> Vec<PointPair> {
    let get_stride = |count: usize| count.div_ceil(MAX_PAIRS_PER_CHAIN);
    if copy.residues.is_empty() {
        let atoms = original.atoms.iter().zip(&copy.atoms).step_by(get_stride(copy.atoms.len()));
        atoms.map(|(a, b)| (a.position(), b.position())).collect()
    } else {
        let residues = original.residues.iter().zip(&copy.residues).step_by(get_stride(copy.residues.len()));
        residues.map(|(a, b)| (a.ca, b.ca)).collect()
    }
}
