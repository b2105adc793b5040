//! Expansion of assembly operators, NCS operators and model copies to [`SymmetryOperator`]s.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use nalgebra::Matrix3;

use super::limits::{CHAIN_LIST_LENGTH, EXTRA_COPY_COUNT, FACTOR_COUNT, IDENTIFIER_BYTES, OPERATOR_COUNT};
use super::model::SymmetryOperator;
use crate::error::Result;
use crate::geometry::Pose;
use crate::geometry::superpose::find_nearest_rotation;

/// Two operators that differ by less than this translation (Å) and rotation (radians) are the same copy.
const DUPLICATE_TOLERANCE: (f64, f64) = (1.0, 0.01);

/// A rotation matrix with the translation as its fourth column.
pub(super) type AffineMatrix = nalgebra::Matrix3x4<f64>;

/// The symmetry records of a file.
#[derive(Default)]
pub(super) struct Symmetry {
    generators: Vec<Generator>,
    matrices: HashMap<String, AffineMatrix>,
    /// NCS operators and model copies, with their chain indices. `None` selects all chains.
    extra_copies: Vec<(String, Pose, Option<Vec<usize>>)>,
    /// Totals over `generators`, for the limits.
    product_count: usize,
    chain_name_count: usize,
}

/// A set of chains, and the operators of the first assembly that apply to it.
struct Generator {
    chain_names: Vec<String>,
    /// Lists of operator ids. Each product of one id from every list is applied, last factor first.
    factors: Vec<Vec<String>>,
}

impl Symmetry {
    /// Adds a generator from an mmCIF operator expression such as `1`, `1,2,5`, `(1-60)` or `(X0)(1-20)`.
    pub fn add_generator(&mut self, expression: &str) -> Result<()> {
        let mut factors = Vec::new();
        let mut product_count = 1;
        for list in expression.split(['(', ')']).filter(|list| !list.trim().is_empty()) {
            let mut ids = Vec::new();
            for item in list.split(',').map(str::trim) {
                IDENTIFIER_BYTES.check(item.len())?;
                let range = item.split_once('-').and_then(|(a, b)| Some(a.parse::<u32>().ok()?..=b.parse().ok()?));
                match range {
                    Some(range) => ids.extend(range.take(OPERATOR_COUNT.max + 1).map(|id| id.to_string())),
                    None => ids.push(item.to_owned()),
                }
                OPERATOR_COUNT.check(product_count * ids.len())?;
            }
            product_count *= ids.len().max(1);
            factors.push(ids);
            FACTOR_COUNT.check(factors.len())?;
        }
        self.product_count += product_count;
        self.generators.push(Generator { chain_names: Vec::new(), factors });
        OPERATOR_COUNT.check(self.product_count)
    }

    /// Adds `names` to the chains of the last generator.
    pub fn add_chain_names<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        let Some(generator) = self.generators.last_mut() else { return Ok(()) };
        for name in names {
            self.chain_name_count += 1;
            CHAIN_LIST_LENGTH.check(self.chain_name_count)?;
            IDENTIFIER_BYTES.check(name.len())?;
            generator.chain_names.push(name.to_owned());
        }
        Ok(())
    }

    /// Defines the operator `id` of the mmCIF expressions.
    pub fn define_matrix(&mut self, id: String, matrix: AffineMatrix) -> Result<()> {
        IDENTIFIER_BYTES.check(id.len())?;
        self.matrices.insert(id, matrix);
        OPERATOR_COUNT.check(self.matrices.len())
    }

    /// Adds a `BIOMT` operator to the last generator. Each generator may reuse the ids of earlier ones.
    pub fn add_biomt_matrix(&mut self, id: &str, matrix: AffineMatrix) -> Result<()> {
        let Some(generator) = self.generators.last_mut() else { return Ok(()) };
        let id = if self.matrices.contains_key(id) { format!("{id}.{}", self.matrices.len()) } else { id.to_owned() };
        generator.factors.resize_with(1, Vec::new);
        generator.factors[0].push(id.clone());
        OPERATOR_COUNT.check(generator.factors[0].len())?;
        self.define_matrix(id, matrix)
    }

    /// Adds an NCS operator whose copy is not among the file's atoms.
    pub fn add_ncs_matrix(&mut self, id: &str, matrix: &AffineMatrix) -> Result<()> {
        IDENTIFIER_BYTES.check(id.len())?;
        to_rigid_transform(matrix).map_or(Ok(()), |transform| self.add_copy(format!("ncs{id}"), transform, None))
    }

    /// Adds a copy of the chains at the ascending `chain_indices`, or of all chains.
    pub fn add_copy(&mut self, name: String, transform: Pose, chain_indices: Option<Vec<usize>>) -> Result<()> {
        self.extra_copies.push((name, transform, chain_indices));
        EXTRA_COPY_COUNT.check(self.extra_copies.len())
    }

    /// Returns all copies, given the name by which assemblies refer to each chain. Omits the identity, and operators
    /// that are undefined or not rigid.
    pub fn expand_operators(&self, chain_names: &[String]) -> Result<Vec<SymmetryOperator>> {
        let mut indices_by_name: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, name) in chain_names.iter().enumerate() {
            indices_by_name.entry(name).or_default().push(index);
        }
        let (mut operators, mut chain_list_length) = (Vec::new(), 0);
        for generator in &self.generators {
            let names: BTreeSet<&str> = generator.chain_names.iter().map(String::as_str).collect();
            let mut chains: Vec<usize> =
                names.into_iter().filter_map(|name| indices_by_name.get(name)).flatten().copied().collect();
            chains.sort_unstable();
            chain_list_length += chains.len();
            CHAIN_LIST_LENGTH.check(chain_list_length)?;
            let chains: Arc<[usize]> = chains.into();
            let products = self.multiply_factors(&generator.factors).into_iter();
            let copies = products.filter(|(_, transform)| !is_identity(transform) && !chains.is_empty());
            operators.extend(copies.map(|(name, motion)| SymmetryOperator {
                name,
                transform: motion,
                chains: chains.clone(),
            }));
            OPERATOR_COUNT.check(operators.len())?;
        }
        // Entries often state the same symmetry both as an assembly and as NCS.
        let all_chains: Arc<[usize]> = (0..chain_names.len()).collect();
        for (name, transform, chains) in self.extra_copies.iter().filter(|copy| !is_identity(&copy.1)) {
            let mut chains = chains.as_deref().map_or_else(|| all_chains.clone(), Arc::from);
            for duplicate in operators.iter().filter(|operator| is_duplicate(&operator.transform, transform)) {
                chains =
                    chains.iter().copied().filter(|index| duplicate.chains.binary_search(index).is_err()).collect();
            }
            if !chains.is_empty() {
                operators.push(SymmetryOperator { name: name.clone(), transform: *transform, chains });
            }
        }
        Ok(operators)
    }

    fn multiply_factors(&self, factors: &[Vec<String>]) -> Vec<(String, Pose)> {
        let mut products = vec![(String::new(), Pose::identity())];
        for ids in factors {
            let transforms: Vec<_> =
                ids.iter().filter_map(|id| Some((id, to_rigid_transform(self.matrices.get(id)?)?))).collect();
            let multiply = |(name, left): &(String, Pose)| -> Vec<_> {
                let separator = if name.is_empty() { "" } else { "x" };
                transforms.iter().map(|(id, right)| (format!("{name}{separator}{id}"), left * right)).collect()
            };
            products = products.iter().flat_map(multiply).collect();
        }
        products
    }
}

pub(super) fn is_identity(transform: &Pose) -> bool {
    transform.translation.vector.norm() <= 0.1 && transform.rotation.angle() <= 1e-3
}

fn is_duplicate(a: &Pose, b: &Pose) -> bool {
    (a.translation.vector - b.translation.vector).norm() < DUPLICATE_TOLERANCE.0
        && a.rotation.angle_to(&b.rotation) < DUPLICATE_TOLERANCE.1
}

fn to_rigid_transform(matrix: &AffineMatrix) -> Option<Pose> {
    let linear: Matrix3<f64> = matrix.fixed_columns::<3>(0).into();
    let is_orthogonal = (linear * linear.transpose() - Matrix3::identity()).norm() < 0.05;
    (is_orthogonal && linear.determinant() > 0.0 && matrix.iter().all(|value| value.is_finite()))
        .then(|| Pose::from_parts(matrix.column(3).into_owned().into(), find_nearest_rotation(&linear)))
}
