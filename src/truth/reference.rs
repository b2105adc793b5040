//! The reference structures of an entry, and their comparison with its map.

use std::sync::Arc;

use rand::{SeedableRng, rngs::SmallRng};

use super::overlay::{DensitySampler, MIN_OVERLAY};
use super::rmsd::compute_ca_moments;
use super::shape::{ShapeMatch, find_antibodies_by_shape};
use crate::antibody::{Antibody, ClassRecognizer, find_antibodies, find_antibodies_on_chains};
use crate::error::{Classify, ErrorKind, Result, ensure};
use crate::geometry::{Bounds, Kind, Point, Pose};
use crate::map::Grid;
use crate::schema::input::ChainPair;
use crate::schema::rows::{StructureStatus, TrueAntibody};
use crate::structure::{Atom, Chain, Structure, SymmetryOperator};
use crate::template::{BackboneResidue, ChainType, Template, TemplateSet};

/// Two distinct antibodies cannot have centres this close, so such a pair is one antibody modelled twice.
const DUPLICATE_DISTANCE_ANGSTROM: f64 = 15.0;
/// The number of atoms of each instance that are compared with the map.
const OVERLAY_SAMPLE_SIZE: usize = 3000;
/// The margin around the structure in the CrAI paper's database and benchmark.
const CROP_MARGIN_ANGSTROM: f64 = 25.0;
/// Distances to the model are capped at this value.
const MAX_MODEL_DISTANCE_ANGSTROM: f64 = 50.0;
/// A modelled atom within this distance occupies the position of a template's Cα atom.
const OCCUPANCY_DISTANCE_ANGSTROM: f64 = 4.0;

/// An entry's structures and their antibodies, independent of its map.
pub struct Reference {
    models: Vec<Arc<ReferenceStructure>>,
    templates: TemplateSet,
}

struct ReferenceStructure {
    name: String,
    structure: Structure,
    /// The bounding box of each chain.
    bounds: Vec<Bounds>,
    /// The deposited antibodies, listed ones first, each with the index of its heavy chain.
    antibodies: Vec<(usize, TrueAntibody)>,
}

/// The deposited coordinates of a structure, or the copy that one operator generates.
#[derive(Clone, Copy)]
struct Instance<'a> {
    model: &'a Arc<ReferenceStructure>,
    operator: Option<&'a SymmetryOperator>,
}

/// The antibodies that an entry's structures put in its map.
pub struct Truth {
    /// Whether any structure overlays the map.
    pub status: StructureStatus,
    /// The highest overlay of any instance, from 0 to 1.
    pub overlay: f32,
    /// The rows of the `truth` table.
    pub antibodies: Vec<TrueAntibody>,
    /// The names of the instances that do not contribute to the truth: `STRUCTURE`, or `STRUCTURE/OPERATOR`.
    pub excluded_copies: Vec<String>,
    /// The instances that contribute to the truth.
    modelled: Vec<(Arc<ReferenceStructure>, Option<SymmetryOperator>)>,
    templates: TemplateSet,
}

impl Reference {
    /// Returns [`Reference::with_templates`] for the bundled antibody templates.
    pub fn new(structures: Vec<(String, Structure)>, listed: &[ChainPair]) -> Result<Reference> {
        Reference::with_templates(structures, listed, TemplateSet::bundled())
    }

    /// Creates a reference for the classes of `templates` from named `structures`. Fails if a chain pair in `listed`
    /// holds no antibody. For a custom class, `listed` is ignored.
    pub fn with_templates(
        structures: Vec<(String, Structure)>,
        listed: &[ChainPair],
        templates: &TemplateSet,
    ) -> Result<Reference> {
        let recognizer = ClassRecognizer::from_templates(templates);
        let listed = if recognizer.is_some() { &[] } else { listed };
        ensure!(!structures.is_empty(), MissingStructure, "there is no structure");
        let mut rows: Vec<Vec<(usize, TrueAntibody)>> = vec![Vec::new(); structures.len()];
        for (index, chain_pair) in listed.iter().enumerate() {
            let found = structures.iter().zip(&mut rows).find_map(|((name, structure), rows)| {
                let light = match &chain_pair.light {
                    Some(light) => Some(find_chain(structure, light)?),
                    None => None,
                };
                let found = find_antibodies_on_chains(structure, find_chain(structure, &chain_pair.heavy)?, light);
                (!found.is_empty()).then_some((name, structure, found, rows))
            });
            let (name, structure, found, rows) = found.or_kind(ErrorKind::InvalidStructure, || {
                let light = chain_pair.light.as_ref().map_or(String::new(), |light| format!(" with {light}"));
                format!("there is no antibody on chain {}{light}; correct Hchain and Lchain", chain_pair.heavy)
            })?;
            // A chain with two nanobodies is listed twice. Further repeats are ignored.
            let repeat_count = listed[..index].iter().filter(|earlier| *earlier == chain_pair).count();
            let mark_listed =
                |(chain, row)| (chain, TrueAntibody { listed: true, light: chain_pair.light.clone(), ..row });
            rows.extend(
                found
                    .get(repeat_count)
                    .map(|antibody| mark_listed(build_truth_row(name, structure, antibody, templates))),
            );
        }
        let build_model = |((name, structure), mut rows): ((String, Structure), Vec<_>)| {
            let (by_sequence, by_shape) = match &recognizer {
                Some(recognizer) => (recognizer.find_members(&structure), Vec::new()),
                None => (find_antibodies(&structure), find_antibodies_by_shape(&structure)),
            };
            rows.extend(by_sequence.iter().map(|antibody| build_truth_row(&name, &structure, antibody, templates)));
            rows.extend(by_shape.iter().map(|antibody| build_shape_truth_row(&name, &structure, antibody, templates)));
            let compute_bounds = |chain: &Chain| Bounds::from_points(chain.atoms.iter().map(Atom::position));
            let bounds =
                structure.chains.iter().map(|chain| compute_bounds(chain).expect("a chain has atoms")).collect();
            Arc::new(ReferenceStructure { name, structure, bounds, antibodies: rows })
        };
        Ok(Reference {
            models: structures.into_iter().zip(rows).map(build_model).collect(),
            templates: templates.clone(),
        })
    }

    /// Returns the bounding box of the deposited coordinates.
    pub fn compute_bounds(&self) -> Bounds {
        let corners = self.models.iter().flat_map(|model| &model.bounds).flat_map(|bounds| [bounds.min, bounds.max]);
        Bounds::from_points(corners).expect("there is a structure")
    }

    /// Returns the region to which the CrAI paper crops a map.
    pub fn get_crop_bounds(&self) -> Bounds {
        self.compute_bounds().expand_by(CROP_MARGIN_ANGSTROM)
    }

    /// Returns the truth for the map with `grid`, whose positions `grid_to_map` takes to the map frame.
    ///
    /// Only instances that overlay the map are included, because a fitted model may belong to a related map, and a
    /// focused map contains one copy of many. If none overlays, the deposited antibodies are returned with the status
    /// `Misplaced`.
    pub fn align_to_map(&self, grid: &Grid, grid_to_map: &Pose) -> Truth {
        let density = DensitySampler { grid, grid_to_map };
        let overlays: Vec<_> = self
            .iter_instances()
            .map(|instance| (instance, density.compute_overlay(instance.sample_atom_positions())))
            .collect();
        let overlay = overlays.iter().map(|&(_, overlay)| overlay).fold(0.0, f32::max);
        let status = if overlay >= MIN_OVERLAY { StructureStatus::Ok } else { StructureStatus::Misplaced };
        let is_included = |&(instance, overlay): &(Instance, f32)| match status {
            StructureStatus::Ok => overlay >= MIN_OVERLAY,
            _ => instance.operator.is_none(),
        };
        let (included, excluded): (Vec<_>, Vec<_>) = overlays.into_iter().partition(is_included);
        let instances: Vec<_> = included.into_iter().map(|(instance, _)| instance).collect();
        let excluded_copies = excluded.iter().map(|(instance, _)| instance.format_name()).collect();
        let is_in_map = |centre: &Point| status != StructureStatus::Ok || density.contains(centre);
        Truth { status, excluded_copies, ..self.build_truth(overlay, &instances, is_in_map) }
    }

    /// Returns the truth for a map that covers `map_bounds`, without the map, from the `overlay` and the
    /// [`Truth::excluded_copies`] of an earlier revision of the structures.
    ///
    /// Returns `None` if there are several instances and `excluded_copies` is unknown, or if it excludes all of them.
    pub fn assume_overlay(
        &self,
        overlay: f32,
        excluded_copies: Option<&[String]>,
        map_bounds: Bounds,
    ) -> Option<Truth> {
        let excluded_copies = excluded_copies.or((self.iter_instances().count() == 1).then_some(&[]))?.to_vec();
        let instances: Vec<_> =
            self.iter_instances().filter(|instance| !excluded_copies.contains(&instance.format_name())).collect();
        let is_in_map = |centre: &Point| map_bounds.min <= *centre && *centre <= map_bounds.max;
        (!instances.is_empty()).then(|| Truth { excluded_copies, ..self.build_truth(overlay, &instances, is_in_map) })
    }

    /// Returns the truth of `instances`, which overlay the map.
    fn build_truth(&self, overlay: f32, instances: &[Instance], is_in_map: impl Fn(&Point) -> bool) -> Truth {
        let listed = self.models.iter().flat_map(|model| &model.antibodies).filter(|(_, row)| row.listed);
        let found = instances.iter().flat_map(Instance::iter_antibodies).filter(|row| is_in_map(&get_centre(row)));
        Truth {
            status: StructureStatus::Ok,
            overlay,
            antibodies: deduplicate_antibodies(listed.map(|(_, row)| row.clone()).chain(found)),
            excluded_copies: Vec::new(),
            modelled: instances.iter().map(|instance| (instance.model.clone(), instance.operator.cloned())).collect(),
            templates: self.templates.clone(),
        }
    }

    /// Returns the antibodies of all instances, without comparing them with a map.
    pub fn collect_antibodies(&self) -> Vec<TrueAntibody> {
        deduplicate_antibodies(self.iter_instances().flat_map(|instance| instance.iter_antibodies()))
    }

    /// Iterates over the atoms of all instances, with their transformed positions.
    pub fn iter_atoms(&self) -> impl Iterator<Item = (&Atom, Point)> {
        self.iter_instances().flat_map(|instance| {
            let atoms =
                instance.iter_chain_indices().flat_map(move |chain| &instance.model.structure.chains[chain].atoms);
            atoms.map(move |atom| (atom, instance.get_transform() * atom.position()))
        })
    }

    fn iter_instances(&self) -> impl Iterator<Item = Instance<'_>> {
        let deposited = self.models.iter().map(|model| Instance { model, operator: None });
        deposited.chain(self.models.iter().flat_map(|model| {
            model.structure.operators.iter().map(move |operator| Instance { model, operator: Some(operator) })
        }))
    }
}

impl Truth {
    /// Returns the number of listed antibodies, or of all antibodies if none is listed.
    pub fn count_antibodies(&self) -> usize {
        match self.antibodies.iter().filter(|antibody| antibody.listed).count() {
            0 => self.antibodies.len(),
            listed => listed,
        }
    }

    /// Iterates over the modelled chains that hold no antibody, each with its bounds and its symmetry operator.
    pub fn iter_antigen_chains(&self) -> impl Iterator<Item = (&Chain, Bounds, Option<&SymmetryOperator>)> {
        self.modelled.iter().flat_map(|(model, operator)| {
            let holds_antibody = move |name: &String| {
                model.antibodies.iter().any(|(_, row)| row.heavy == *name || row.light.as_ref() == Some(name))
            };
            let chains = Instance { model, operator: operator.as_ref() }
                .iter_chain_indices()
                .map(move |index| (&model.structure.chains[index], model.bounds[index], operator.as_ref()));
            chains.filter(move |(chain, ..)| !holds_antibody(&chain.name))
        })
    }

    /// Returns the distance from `point` to the nearest modelled atom, in Å, capped at 50.
    pub fn compute_model_distance(&self, point: Point) -> f32 {
        let mut min_squared_distance = MAX_MODEL_DISTANCE_ANGSTROM * MAX_MODEL_DISTANCE_ANGSTROM;
        for (model, operator) in &self.modelled {
            let instance = Instance { model, operator: operator.as_ref() };
            let point = instance.get_transform().inverse_transform_point(&point);
            for chain in instance.iter_chain_indices() {
                let Bounds { min, max } = model.bounds[chain];
                if (point.sup(&min).inf(&max) - point).norm_squared() < min_squared_distance {
                    let atoms = model.structure.chains[chain].atoms.iter();
                    min_squared_distance =
                        atoms.map(|atom| (atom.position() - point).norm_squared()).fold(min_squared_distance, f64::min);
                }
            }
        }
        min_squared_distance.sqrt() as f32
    }

    /// Returns the fraction of the Cα atoms of the `kind` template at `pose` that have a modelled atom within 4 Å.
    pub fn compute_model_overlap(&self, kind: Kind, pose: &Pose) -> f32 {
        let mut unoccupied: Vec<Point> =
            self.templates.get_template(kind).backbone.iter().map(BackboneResidue::ca).collect();
        let residue_count = unoccupied.len();
        let radius = unoccupied.iter().map(|ca| ca.coords.norm()).fold(0.0, f64::max) + OCCUPANCY_DISTANCE_ANGSTROM;
        for (model, operator) in &self.modelled {
            let instance = Instance { model, operator: operator.as_ref() };
            let model_to_template = pose.inv_mul(&instance.get_transform());
            let centre = model_to_template.inverse_transform_point(&Point::origin());
            let is_near = |point: &Point| (point - centre).norm_squared() < radius * radius;
            let chains = instance.iter_chain_indices().filter(|&chain| {
                let Bounds { min, max } = model.bounds[chain];
                is_near(&centre.sup(&min).inf(&max))
            });
            let positions = chains.flat_map(|chain| &model.structure.chains[chain].atoms).map(Atom::position);
            for position in positions.filter(is_near).map(|position| model_to_template * position) {
                unoccupied.retain(|ca| (ca - position).norm_squared() > OCCUPANCY_DISTANCE_ANGSTROM.powi(2));
            }
        }
        1.0 - unoccupied.len() as f32 / residue_count as f32
    }
}

impl<'a> Instance<'a> {
    fn format_name(&self) -> String {
        let name = &self.model.name;
        self.operator.map_or_else(|| name.clone(), |operator| format!("{name}/{}", operator.name))
    }

    fn get_transform(&self) -> Pose {
        self.operator.map_or(Pose::identity(), |operator| operator.transform)
    }

    fn contains_chain(&self, chain: usize) -> bool {
        self.operator.is_none_or(|operator| operator.chains.binary_search(&chain).is_ok())
    }

    fn iter_chain_indices(self) -> impl Iterator<Item = usize> {
        (0..self.model.bounds.len()).filter(move |&chain| self.contains_chain(chain))
    }

    /// Returns a seeded random sample. A regular stride could select the same few atoms in every copy of a chain.
    fn sample_atom_positions(self) -> impl Iterator<Item = Point> {
        let iter_atom_lists =
            move || self.iter_chain_indices().map(move |chain| &self.model.structure.chains[chain].atoms);
        let count: usize = iter_atom_lists().map(Vec::len).sum();
        let mut atom_indices =
            rand::seq::index::sample(&mut SmallRng::seed_from_u64(0), count, count.min(OVERLAY_SAMPLE_SIZE)).into_vec();
        atom_indices.sort_unstable();
        let (mut atoms, mut consumed_count) = (iter_atom_lists().flatten(), 0);
        atom_indices.into_iter().map(move |atom_index| {
            let atom = atoms
                .nth(atom_index - std::mem::replace(&mut consumed_count, atom_index + 1))
                .expect("the index is less than the atom count");
            self.get_transform() * atom.position()
        })
    }

    fn iter_antibodies(&self) -> impl Iterator<Item = TrueAntibody> + use<'a> {
        let instance = *self;
        instance.model.antibodies.iter().filter(move |(chain, _)| instance.contains_chain(*chain)).map(
            move |(_, row)| TrueAntibody {
                pose: instance.get_transform() * row.pose,
                operator: instance.operator.map(|operator| operator.name.clone()),
                listed: false,
                ..row.clone()
            },
        )
    }
}

/// Falls back to a case-insensitive match, because SAbDab names the second domain of an scFv by changing the case of
/// its chain.
fn find_chain(structure: &Structure, name: &str) -> Option<usize> {
    let exact = structure.chains.iter().position(|chain| chain.name == name);
    exact.or_else(|| structure.chains.iter().position(|chain| chain.name.eq_ignore_ascii_case(name)))
}

fn build_truth_row(
    name: &str,
    structure: &Structure,
    antibody: &Antibody,
    templates: &TemplateSet,
) -> (usize, TrueAntibody) {
    let row = TrueAntibody {
        number: 0,
        kind: antibody.kind,
        structure: name.to_owned(),
        heavy: structure.chains[antibody.heavy.chain].name.clone(),
        light: antibody.light.as_ref().map(|light| structure.chains[light.chain].name.clone()),
        operator: None,
        listed: false,
        pose: antibody.pose,
        core_rmsd: antibody.core_rmsd as f32,
        ca_moments: compute_ca_moments(templates, &antibody.pose, |template| {
            antibody.pair_ca_atoms(structure, template)
        }),
    };
    (antibody.heavy.chain, row)
}

fn build_shape_truth_row(
    name: &str,
    structure: &Structure,
    antibody: &ShapeMatch,
    templates: &TemplateSet,
) -> (usize, TrueAntibody) {
    let heavy_chain = antibody.find_chain(ChainType::Heavy).expect("each template has a heavy domain");
    let find_partner = |residue: &BackboneResidue| {
        let key = (residue.chain_type, Some(residue.column?));
        let (_, deposited) = antibody.residues.iter().find(|(other, _)| (other.chain_type, other.column) == key)?;
        Some((residue.ca(), deposited.ca))
    };
    let pair_ca_atoms = |template: &Template| template.backbone.iter().filter_map(find_partner).collect();
    let row = TrueAntibody {
        number: 0,
        kind: antibody.kind,
        structure: name.to_owned(),
        heavy: structure.chains[heavy_chain].name.clone(),
        light: antibody.find_chain(ChainType::Light).map(|chain| structure.chains[chain].name.clone()),
        operator: None,
        listed: false,
        pose: antibody.pose,
        core_rmsd: antibody.rmsd as f32,
        ca_moments: compute_ca_moments(templates, &antibody.pose, pair_ca_atoms),
    };
    (heavy_chain, row)
}

fn get_centre(antibody: &TrueAntibody) -> Point {
    antibody.pose.translation.vector.into()
}

/// Numbers `antibodies` from 1, and drops each unlisted one that coincides with an earlier one.
fn deduplicate_antibodies(antibodies: impl Iterator<Item = TrueAntibody>) -> Vec<TrueAntibody> {
    let mut unique: Vec<TrueAntibody> = Vec::new();
    for antibody in antibodies {
        let is_distinct = |other: &TrueAntibody| {
            (get_centre(other) - get_centre(&antibody)).norm_squared() > DUPLICATE_DISTANCE_ANGSTROM.powi(2)
        };
        if antibody.listed || unique.iter().all(is_distinct) {
            unique.push(TrueAntibody { number: unique.len() as u32 + 1, ..antibody });
        }
    }
    unique
}
