//! A consensus backbone with ideal geometry.
//!
//! A plain mean shortens bonds and collapses variable loops. Instead, the most typical complete example gives the
//! conformation, each atom moves to the mean of the examples with that conformation, and ideal residue and peptide
//! geometry is then imposed.

use crate::geometry::superpose::{PointPair, superpose_pairs};
use crate::geometry::{Point, Vector};
use crate::template::{BackboneResidue, Template};

const N: usize = 0;
const CA: usize = 1;
const C: usize = 2;
const O: usize = 3;
const CB: usize = 4;

/// Two examples of a residue have the same conformation if all their backbone atoms are this close.
const CONFORMATION_TOLERANCE_ANGSTROM: f64 = 2.0;

/// Returns the consensus of superposed `examples`, or `None` if none is complete and unbroken.
/// `column_counts` has the length of each chain's profile.
pub(super) fn compute_consensus_backbone(
    examples: &[Vec<BackboneResidue>],
    column_counts: &[usize],
) -> Option<Vec<BackboneResidue>> {
    let get_slot = |residue: &BackboneResidue| residue.column.map(|column| 2 * column + residue.chain_type as usize);
    let mut by_slot: Vec<Vec<&BackboneResidue>> = vec![Vec::new(); 2 * Template::MAX_COLUMN_COUNT];
    for residue in examples.iter().flatten() {
        if let Some(slot) = get_slot(residue) {
            by_slot[slot].push(residue);
        }
    }
    let compute_mean = |residues: &[&BackboneResidue], atom: usize| {
        Point::from(residues.iter().map(|r| r.atoms[atom].coords).sum::<Vector>() / residues.len() as f64)
    };
    let mean_ca: Vec<Point> = by_slot.iter().map(|residues| compute_mean(residues, CA)).collect();
    let compute_mean_deviation = |example: &[BackboneResidue]| -> f64 {
        const MAX_DEVIATION_ANGSTROM: f64 = 4.0;
        let compute_deviation = |r: &BackboneResidue| {
            get_slot(r)
                .map_or(MAX_DEVIATION_ANGSTROM, |slot| (r.ca() - mean_ca[slot]).norm().min(MAX_DEVIATION_ANGSTROM))
        };
        example.iter().map(compute_deviation).sum::<f64>() / example.len() as f64
    };
    let complete_examples =
        examples.iter().filter(|example| iter_domains(example).all(|domain| is_complete(domain, column_counts)));
    let mut backbone =
        complete_examples.min_by(|a, b| compute_mean_deviation(a).total_cmp(&compute_mean_deviation(b)))?.clone();

    for residue in &mut backbone {
        let Some(slot) = get_slot(residue) else { continue };
        let is_similar = |other: &&BackboneResidue| {
            (N..=O).all(|a| (other.atoms[a] - residue.atoms[a]).norm() < CONFORMATION_TOLERANCE_ANGSTROM)
        };
        let similar: Vec<_> = by_slot[slot].iter().copied().filter(is_similar).collect();
        residue.atoms = std::array::from_fn(|atom| compute_mean(&similar, atom));
        residue.letter = (b'A'..=b'Z').max_by_key(|&letter| similar.iter().filter(|r| r.letter == letter).count())?;
    }
    backbone.chunk_by_mut(|a, b| a.chain_type == b.chain_type).for_each(regularize_geometry);
    Some(backbone)
}

fn iter_domains(backbone: &[BackboneResidue]) -> impl Iterator<Item = &[BackboneResidue]> {
    backbone.chunk_by(|a, b| a.chain_type == b.chain_type)
}

fn is_complete(domain: &[BackboneResidue], column_counts: &[usize]) -> bool {
    let last_column = column_counts[domain[0].chain_type as usize] - 1;
    let is_bonded = domain.windows(2).all(|pair| (pair[1].atoms[N] - pair[0].atoms[C]).norm() < 1.7);
    is_bonded && domain[0].column == Some(0) && domain[domain.len() - 1].column == Some(last_column)
}

/// Returns the N, Cα, C and O positions followed by the Cβ position of an L-amino acid.
pub(super) fn add_beta_carbon([n, ca, c, o]: [Point; 4]) -> [Point; 5] {
    let [ideal_n, ideal_ca, ideal_c, ideal_cb] = create_ideal_residue();
    [n, ca, c, o, superpose_pairs(&[(ideal_n, n), (ideal_ca, ca), (ideal_c, c)]) * ideal_cb]
}

fn offset_in_plane(from: Point, length: f64, degrees: f64) -> Point {
    from + length * Vector::new(degrees.to_radians().cos(), degrees.to_radians().sin(), 0.0)
}

/// Returns N, Cα, C and Cβ with the bond lengths and angles of Engh and Huber.
fn create_ideal_residue() -> [Point; 4] {
    let ca = Point::origin();
    [offset_in_plane(ca, 1.458, 111.2), ca, offset_in_plane(ca, 1.525, 0.0), Point::new(-0.526, -0.777, -1.208)]
}

/// Returns Cα, C, O and the next residue's N and Cα. `bend_degrees` is the change of direction at that N.
fn create_ideal_peptide(bend_degrees: f64) -> [Point; 5] {
    let c = Point::origin();
    let n = offset_in_plane(c, 1.329, 0.0);
    [offset_in_plane(c, 1.525, 116.2), c, offset_in_plane(c, 1.231, -123.0), n, offset_in_plane(n, 1.458, bend_degrees)]
}

/// Iteratively superposes an ideal rigid body on each residue and peptide plane, and moves each atom to the mean of its
/// superposed positions. Clashing atoms get additional targets that separate them.
fn regularize_geometry(domain: &mut [BackboneResidue]) {
    const ITERATION_COUNT: usize = 400;
    const TRANS_BEND_DEGREES: f64 = -58.3;
    const CIS_BEND_DEGREES: f64 = 53.0;
    let mut bodies: Vec<Vec<(Point, (usize, usize))>> = Vec::new();
    for i in 0..domain.len() {
        bodies.push(create_ideal_residue().into_iter().zip([N, CA, C, CB].map(|atom| (i, atom))).collect());
        let mut peptide = vec![(i, CA), (i, C), (i, O)];
        peptide.extend(domain.get(i + 1).into_iter().flat_map(|_| [(i + 1, N), (i + 1, CA)]));
        let is_cis = domain.get(i + 1).is_some_and(|next| (next.ca() - domain[i].ca()).norm() < 3.2);
        bodies.push(
            create_ideal_peptide(if is_cis { CIS_BEND_DEGREES } else { TRANS_BEND_DEGREES })
                .into_iter()
                .zip(peptide)
                .collect(),
        );
    }
    // The length of a short hydrogen bond.
    const MIN_CONTACT_ANGSTROM: f64 = 2.75;
    let count_atoms = |residue: &BackboneResidue| if residue.letter == b'G' { CB } else { CB + 1 };
    let atoms: Vec<_> =
        domain.iter().enumerate().flat_map(|(i, residue)| (0..count_atoms(residue)).map(move |a| (i, a))).collect();
    let compute_distance = |domain: &[BackboneResidue], [(i, a), (j, b)]: [(usize, usize); 2]| {
        (domain[i].atoms[a] - domain[j].atoms[b]).norm()
    };
    let pairs = atoms.iter().flat_map(|&first| atoms.iter().map(move |&second| [first, second]));
    let close_pairs: Vec<_> = pairs
        .filter(|&pair| pair[1].0 > pair[0].0 + 1 && compute_distance(domain, pair) < MIN_CONTACT_ANGSTROM + 1.0)
        .collect();
    for _ in 0..ITERATION_COUNT {
        let mut sums = vec![[(Vector::zeros(), 0.0); 5]; domain.len()];
        let mut add_target = |(i, atom): (usize, usize), target: Vector| {
            sums[i][atom] = (sums[i][atom].0 + target, sums[i][atom].1 + 1.0)
        };
        for body in &bodies {
            let pairs: Vec<PointPair> = body.iter().map(|&(ideal, (i, atom))| (ideal, domain[i].atoms[atom])).collect();
            let pose = superpose_pairs(&pairs);
            body.iter().for_each(|&(ideal, atom)| add_target(atom, (pose * ideal).coords));
        }
        for &[(i, a), (j, b)] in
            close_pairs.iter().filter(|&&pair| compute_distance(domain, pair) < MIN_CONTACT_ANGSTROM)
        {
            let (first, second) = (domain[i].atoms[a].coords, domain[j].atoms[b].coords);
            let (middle, half) = ((first + second) / 2.0, (second - first).normalize() * MIN_CONTACT_ANGSTROM / 2.0);
            add_target((i, a), middle - half);
            add_target((j, b), middle + half);
        }
        for (residue, sums) in domain.iter_mut().zip(sums) {
            residue.atoms = sums.map(|(sum, weight)| Point::from(sum / weight));
        }
    }
}
