//! The constant domains of a Fab (CH1 and CL), and its elbow angle.

use std::ops::Range;
use std::sync::LazyLock;

use super::domain::Domain;
use super::profile::{Alignment, Profile};
use super::recognize::Antibody;
use crate::geometry::superpose::{PointPair, superpose_inliers};
use crate::geometry::{Kind, Point, Pose, Vector};
use crate::structure::{Chain, Structure};
use crate::template::{ChainType, Template};

/// Human and mouse CH1, Cκ and Cλ, in one alignment, so that a profile column pairs CH1 with CL. Spaces separate the
/// conserved regions from the loops.
const SEQUENCES: [&str; 6] = [
    "ASTKGPSVFPLAPS SKSTSGG TAALGCLVKDYFPEPVTVSW NSGALTS--GVHTFPAVLQS-SG LYSLSSVVTVP SSSLGT-Q TYICNVNHKPSNTKVDKKV",
    "AKTTPPSVYPLAPG SAAQTNS MVTLGCLVKGYFPEPVTVTW NSGSLSS--GVHTFPAVLQS--D LYTLSSSVTVP SSTWPS-E TVTCNVAHPASSTKVDKKI",
    "RTVAAPSVFIFPPS DEQLKSG TASVVCLLNNFYPREAKVQW KVDNALQSGNSQESVTEQDSKDS TYSLSSTLTLS KADYEKHK VYACEVTHQGLSSPVTKSF",
    "RADAAPTVSIFPPS SEQLTSG GASVVCFLNNFYPKDINVKW KIDGSERQNGVLNSWTDQDSKDS TYSMSSTLTLT KDEYERHN SYTCEATHKTSTSPIVKSF",
    "QPKAAPSVTLFPPS SEELQAN KATLVCLISDFYPGAVTVAW KADSSPVKAGVETTTPSKQS-NN KYAASSYLSLT PEQWKSHR SYSCQVTHEG--STVEKTV",
    "QPKSSPSVTLFPPS SEELETN KATLVCTITDFYPGVVTVDW KVDGTPVTQGMETTQPSKQS-NN KYMASSYLTLT ARAWERHS SYSCQVTHEG--HTVEKSL",
];
/// The number of residues after a variable domain that are searched.
const SEARCH_LENGTH: usize = 130;
/// In BLOSUM62 units.
const MIN_SCORE: f64 = 120.0;
const MIN_PAIR_COUNT: usize = 40;

static PROFILE: LazyLock<Profile> = LazyLock::new(|| Profile::from_sequences(&SEQUENCES));

/// The CH1 and CL domains of one Fab.
#[derive(Clone, Debug)]
pub struct ConstantDomains {
    /// The residue indices of CH1 in the heavy chain, and of CL in the light chain.
    pub residues: [Range<usize>; 2],
    /// Whether CL is of the λ type, rather than κ.
    pub is_lambda: bool,
    /// For CH1 and CL, the Cα position in each profile column.
    positions: [Vec<Option<Point>>; 2],
}

impl ConstantDomains {
    /// Returns the constant domains that follow the variable domains of `antibody`, if it has both.
    pub fn find_in_fab(structure: &Structure, antibody: &Antibody) -> Option<ConstantDomains> {
        let get_segment = |domain: &Domain| (&structure.chains[domain.chain], domain.residues.end);
        ConstantDomains::find_in_chains([get_segment(&antibody.heavy), get_segment(antibody.light.as_ref()?)])
    }

    /// Searches the heavy and the light chain, each from the given residue index.
    pub(super) fn find_in_chains(segments: [(&Chain, usize); 2]) -> Option<ConstantDomains> {
        let [heavy, light] = segments.map(|(chain, start)| {
            chain.residues[start..].iter().take(SEARCH_LENGTH).map(|r| r.letter).collect::<Vec<u8>>()
        });
        let align_segment = |(chain, start): (&Chain, usize), sequence: &[u8]| {
            let Alignment { score, pairs } = PROFILE.align(sequence);
            let mut positions = vec![None; PROFILE.columns.len()];
            pairs.iter().for_each(|&(column, index)| positions[column] = Some(chain.residues[start + index].ca));
            let residues = start + pairs.first()?.1..start + pairs.last()?.1 + 1;
            (score >= MIN_SCORE).then_some((residues, positions))
        };
        let (heavy_domain, light_domain) = (align_segment(segments[0], &heavy)?, align_segment(segments[1], &light)?);
        static LIGHT_PROFILES: LazyLock<[Profile; 2]> = LazyLock::new(|| {
            [SEQUENCES[2], SEQUENCES[4]].map(|sequence| Profile::from_sequences(&[&sequence.replace('-', "")]))
        });
        let [kappa_score, lambda_score] = LIGHT_PROFILES.each_ref().map(|profile| profile.align(&light).score);
        Some(ConstantDomains {
            residues: [heavy_domain.0, light_domain.0],
            is_lambda: lambda_score > kappa_score,
            positions: [heavy_domain.1, light_domain.1],
        })
    }

    /// Returns the Cα positions of `self` with the corresponding ones of `other`.
    pub fn pair_ca_atoms(&self, other: &ConstantDomains) -> Vec<PointPair> {
        let pairs = self.positions.iter().flatten().zip(other.positions.iter().flatten());
        pairs.filter_map(|(&a, &b)| a.zip(b)).collect()
    }

    /// Returns the transform that superposes `self` on `other`, and the RMSD without outliers, in Å.
    pub fn superpose_on(&self, other: &ConstantDomains) -> Option<(Pose, f64)> {
        let pairs = self.pair_ca_atoms(other);
        (pairs.len() >= MIN_PAIR_COUNT).then(|| superpose_inliers(&pairs))
    }

    /// Returns the elbow angle in degrees, given the transform from these domains' frame to the Fv template's frame.
    ///
    /// It is the angle between the pseudo-dyad axes of the variable and the constant domains. It exceeds 180° if the
    /// Fab bends toward the light chain's side, as λ Fabs often do.
    pub fn compute_elbow_angle(&self, to_fv_frame: &Pose) -> f64 {
        static FV_AXIS: LazyLock<Vector> = LazyLock::new(compute_fv_axis);
        let columns = PROFILE.columns.iter().zip(&self.positions[0]).zip(&self.positions[1]);
        let pairs = columns.filter(|((column, _), _)| column.is_framework()).filter_map(|((_, &a), &b)| a.zip(b));
        let pairs: Vec<PointPair> = pairs.map(|(a, b)| (to_fv_frame * a, to_fv_frame * b)).collect();
        let centre = pairs.iter().map(|(a, b)| a.coords + b.coords).sum::<Vector>();
        let axis = compute_dyad_axis(&pairs, &centre);
        let backbone = &Template::for_kind(Kind::Fv).backbone;
        let [heavy_end, light_end] = ChainType::ALL.map(|chain_type| {
            backbone.iter().rfind(|r| r.chain_type == chain_type).expect("an Fv has both chains").ca()
        });
        let angle = FV_AXIS.angle(&axis).to_degrees();
        if FV_AXIS.cross(&axis).dot(&(heavy_end - light_end)) > 0.0 { 360.0 - angle } else { angle }
    }
}

/// Returns the axis of the rotation that superposes `pairs`, with a positive component along `direction`.
fn compute_dyad_axis(pairs: &[PointPair], direction: &Vector) -> Vector {
    let axis = superpose_inliers(pairs).0.rotation.imag().normalize();
    axis * axis.dot(direction).signum()
}

/// Returns the pseudo-dyad axis of the Fv template, from the residues around its conserved ones.
fn compute_fv_axis() -> Vector {
    let backbone = &Template::for_kind(Kind::Fv).backbone;
    let find_ca = |chain_type: ChainType, imgt_number: u32, offset: isize| {
        let column = Profile::for_role(chain_type).find_conserved_column(chain_type, imgt_number)?;
        let column = column.checked_add_signed(offset);
        backbone.iter().find(|residue| residue.chain_type == chain_type && residue.column == column).map(|r| r.ca())
    };
    let positions = [23, 41, 104, 118, 122].into_iter().flat_map(|number| (-2..=2).map(move |offset| (number, offset)));
    let pair_position =
        |(number, offset)| find_ca(ChainType::Heavy, number, offset).zip(find_ca(ChainType::Light, number, offset));
    compute_dyad_axis(&positions.filter_map(pair_position).collect::<Vec<_>>(), &Vector::z())
}
