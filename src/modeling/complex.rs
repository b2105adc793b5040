//! Combines the placed antibodies, the antigen and their contacts.

use std::collections::HashSet;
use std::iter::repeat;
use std::sync::LazyLock;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::antibody_model::AntibodyModel;
use super::antigen_model::AntigenModel;
use super::antigen_trace::trace_antigen_chains;
use super::contacts::{AntigenChain, Contact, find_contacts};
use super::density::DensityMap;
use super::docking::{Docking, dock_antigen};
use super::neighbors::NeighborGrid;
use super::placement::{PlacedAntibody, place_antibody};
use super::relative_density::{ANTIBODY_CLEARANCE_ANGSTROM, compute_relative_density};
use crate::antibody::ConstantTemplate;
use crate::error::Result;
use crate::geometry::{Bounds, Kind, Point, Pose};
use crate::schema::competition::AntigenRow;
use crate::structure::{Atom, Chain, Structure};
use crate::template::TemplateSet;

/// Where the antigen's atoms come from.
#[derive(Clone, Copy)]
pub enum AntigenSource<'a> {
    /// No antigen, and so no contacts.
    None,
    /// Chains whose poses in the map are known.
    Placed(&'a [AntigenChain<'a>]),
    /// A model in any frame, which is docked as one rigid body.
    Model(&'a AntigenModel),
}

/// The result of [`build_complex`].
#[derive(Clone, Debug)]
pub struct Complex {
    /// One antibody for each detection, in order.
    pub antibodies: Vec<PlacedAntibody>,
    /// The result of docking, for [`AntigenSource::Model`].
    pub docking: Option<Docking>,
    /// The chains of all confidently docked copies, in the map frame. From the second copy on, names end in `_COPY`.
    pub antigen_chains: Vec<Chain>,
    /// The contacts of all antibodies, ordered by rank.
    pub contacts: Vec<Contact>,
    /// The sequence and Cα atoms of each antigen chain near a detection.
    pub antigen_traces: Vec<AntigenRow>,
}

impl Complex {
    /// Returns the antibodies followed by the docked antigen.
    pub fn to_structure(&self) -> Structure {
        let chains = self.antibodies.iter().flat_map(|antibody| &antibody.chains).chain(&self.antigen_chains);
        Structure { chains: chains.cloned().collect(), operators: Vec::new() }
    }
}

/// Returns the digest of the bundled data that complexes depend on beyond the templates, as 16 hexadecimal digits.
pub fn get_asset_digest() -> &'static str {
    static DIGEST: LazyLock<String> =
        LazyLock::new(|| format!("{:016x}", xxh3_64(ConstantTemplate::BUNDLED_FILE.as_bytes())));
    &DIGEST
}

/// Places a whole antibody at each of `detections`, places the antigen, and lists their contacts.
///
/// Each detection gets the best of the `models` of its kind, or the consensus in `templates` if there is none. Fails
/// only if the antigen model cannot be docked because of a size limit.
pub fn build_complex(
    map: &DensityMap,
    detections: &[(Kind, Pose)],
    models: &[AntibodyModel],
    antigen: AntigenSource,
    templates: &TemplateSet,
) -> Result<Complex> {
    let place_detection =
        |(index, (kind, pose)): (usize, &(Kind, Pose))| place_antibody(map, *kind, pose, index + 1, models, templates);
    let mut antibodies: Vec<PlacedAntibody> = detections.par_iter().enumerate().map(place_detection).collect();
    let antibody_atoms: Vec<Point> = antibodies.iter().flat_map(PlacedAntibody::list_atom_positions).collect();
    let neighbors = NeighborGrid::new(&antibody_atoms, ANTIBODY_CLEARANCE_ANGSTROM);
    for (antibody, (_, pose)) in antibodies.iter_mut().zip(detections) {
        antibody.relative_density = compute_relative_density(map, pose, &neighbors);
    }

    let (mut docking, mut copies) = (None, Vec::new());
    if let AntigenSource::Model(model) = antigen {
        let docked = &docking.insert(dock_antigen(map, model, &antibody_atoms)?).copies;
        copies.extend(docked.iter().map(|copy| model.place_chains(map, &copy.pose, &neighbors)));
    }
    let mut names: HashSet<String> =
        antibodies.iter().flat_map(|antibody| &antibody.chains).map(|chain| chain.name.clone()).collect();
    let (mut docked_chains, mut antigen_chains) = (Vec::new(), Vec::new());
    for (chain, number) in copies.iter().zip(1..).flat_map(|(chains, number)| chains.iter().zip(repeat(number))) {
        let bounds = Bounds::from_points(chain.atoms.iter().map(Atom::position)).expect("a chain has atoms");
        docked_chains.push(AntigenChain { chain, bounds, pose: Pose::identity(), copy: Some(number.to_string()) });
        let mut renamed = chain.clone();
        while !names.insert(renamed.name.clone()) {
            renamed.name += &format!("_{number}");
        }
        antigen_chains.push(renamed);
    }
    let chains = if let AntigenSource::Placed(chains) = antigen { chains } else { &docked_chains };
    let with_antigen = if chains.is_empty() { &[] } else { &antibodies[..] };
    let contacts = with_antigen
        .par_iter()
        .enumerate()
        .flat_map_iter(|(index, antibody)| {
            find_contacts(antibody, (templates.get_template(antibody.kind), &detections[index].1), index + 1, chains)
        })
        .collect();
    let antigen_traces = trace_antigen_chains(chains, detections);
    Ok(Complex { antibodies, docking, antigen_chains, contacts, antigen_traces })
}
