//! Composes a scene: a subject at the origin, with neighbours, symmetry mates or lattice copies around it.

use std::f64::consts::{PI, TAU};
use std::sync::LazyLock;

use nalgebra::{Point3, Unit};
use rand::prelude::*;

use super::builder::{AssemblyBuilder, WEAK_NEIGHBOUR_PROBABILITY};
use super::collision::CollisionGrid;
use super::fragment::{Assembly, Disorder, Fragment};
use super::library::MoleculeClass::{self, Any, Custom, Fv, LookAlike, Plain, Unambiguous, Vhh};
use super::molecule::{Atom, Molecule, compute_centroid};
use super::random::{draw_direction, draw_normal_vector, draw_rotation};
use crate::geometry::{Bounds, Point, Pose, Rotation, Vector, iter_indices, rotate_z_to};
use crate::simulate::label::SceneLayout;
use crate::structure::Element;

/// The fraction of antibody subjects that are isolated and bound to an unrelated molecule. A few hundred nanobodies,
/// each always beside its own antigen, are too few.
const GRAFTED_FRACTION: f64 = 0.25;
const MAX_NEIGHBOUR_COUNT: usize = 5;
/// Lattice copies reach this many cells from the origin along each axis.
const LATTICE_RADIUS: usize = 3;
const STREAK_ATOM_SPACING_ANGSTROM: f32 = 1.25;

/// A line of atoms along z, which starts at the origin.
static STREAK_ATOMS: LazyLock<[Atom; 56]> = LazyLock::new(|| {
    std::array::from_fn(|index| Atom {
        position: Point3::new(0.0, 0.0, index as f32 * STREAK_ATOM_SPACING_ANGSTROM),
        b_factor: 0,
        element: Element::Carbon,
        is_side_chain: false,
    })
});

/// The probabilities of the classes of a scene's subject.
#[derive(Clone, Copy)]
pub struct SubjectDistribution {
    weights: &'static [(MoleculeClass, f64)],
    /// The fraction of look-alikes that are grafted. A V-set domain most resembles a nanobody when it is isolated.
    grafted_look_alike_fraction: f64,
}

impl SubjectDistribution {
    /// For crops that show too little around a domain to recognise a look-alike.
    pub const SMALL_CROP: SubjectDistribution = SubjectDistribution {
        weights: &[(Fv, 0.34), (Vhh, 0.36), (LookAlike, 0.14), (Plain, 0.16)],
        grafted_look_alike_fraction: GRAFTED_FRACTION,
    };
    pub const DEFAULT: SubjectDistribution = SubjectDistribution {
        weights: &[(Fv, 0.28), (Vhh, 0.31), (LookAlike, 0.23), (Plain, 0.18)],
        grafted_look_alike_fraction: 0.5,
    };
    /// For a custom class. A network that starts from an antibody model must learn to reject antibodies.
    pub const CUSTOM: SubjectDistribution = SubjectDistribution {
        weights: &[(Custom, 0.5), (Fv, 0.28), (Vhh, 0.06), (LookAlike, 0.04), (Plain, 0.12)],
        grafted_look_alike_fraction: GRAFTED_FRACTION,
    };
    pub const FAB_ONLY: SubjectDistribution = SubjectDistribution {
        weights: &[(Fv, 0.59), (Vhh, 0.0), (LookAlike, 0.0), (Plain, 0.41)],
        grafted_look_alike_fraction: 0.0,
    };
}

/// Composes a scene. Lattice copies and dense filling cover only `region`.
pub fn compose_scene<'a>(
    builder: &mut AssemblyBuilder<'a, '_>,
    distribution: SubjectDistribution,
    region: Bounds,
) -> (Assembly<'a>, SceneLayout) {
    let library = builder.library;
    let get_weight = |&(class, weight): &(MoleculeClass, f64)| if library.has_class(class) { weight } else { 0.0 };
    let &(class, _) = distribution.weights.choose_weighted(builder.rng, get_weight).expect("a class has members");
    let molecule = library.draw_molecule(class, builder.rng).expect("the class has members");
    let is_antibody = matches!(class, Fv | Vhh | Custom);
    if !is_antibody && builder.rng.random_bool(0.13) {
        return (build_lattice(builder, molecule, region), SceneLayout::Lattice);
    }

    let grafted_fraction = if class == LookAlike { distribution.grafted_look_alike_fraction } else { GRAFTED_FRACTION };
    let is_grafted = class != Plain && builder.rng.random_bool(grafted_fraction);
    let (mut scene, binding_direction) = build_subject(builder, class, molecule, is_grafted);
    let mut grid = CollisionGrid::from_assembly(&scene);
    if is_grafted {
        let direction = (binding_direction + 0.5 * draw_direction(builder.rng)).normalize();
        add_neighbour(builder, &mut scene, &mut grid, direction, false);
    }
    if builder.rng.random_bool(if is_antibody { 0.09 } else { 0.17 }) {
        let scene = build_symmetric_particle(builder, scene, &grid, binding_direction);
        return (scene, SceneLayout::Symmetric);
    }
    for _ in 0..builder.rng.random_range(0..=MAX_NEIGHBOUR_COUNT) {
        let (direction, is_weak) = (draw_direction(builder.rng), builder.rng.random_bool(WEAK_NEIGHBOUR_PROBABILITY));
        add_neighbour(builder, &mut scene, &mut grid, direction, is_weak);
    }
    // A network that has seen only loose scenes detects nanobodies in ribosomes, capsids and filaments.
    if !builder.rng.random_bool(if scene.antibodies.is_empty() { 0.45 } else { 0.1 }) {
        return (scene, SceneLayout::Loose);
    }
    for _ in 0..builder.rng.random_range(6..=14) {
        let Some(filler) = library.draw_molecule(Plain, builder.rng) else { break };
        let shift = draw_direction(builder.rng) * builder.rng.random_range(25.0..65.0);
        let pose = Pose::from(shift) * draw_centring_pose(filler.centre, builder.rng);
        let fragment = Fragment { pose, ..builder.build_fragment(&filler.other_atoms, false) };
        add_without_clashes(&mut scene, &mut grid, &fragment, region);
    }
    (scene, SceneLayout::Dense)
}

/// Draws a pose that moves `pivot` to the origin, with a uniformly distributed rotation.
pub fn draw_centring_pose(pivot: Point, rng: &mut SmallRng) -> Pose {
    draw_rotation(rng) * Pose::from(-pivot.coords)
}

/// Returns the subject, with an antibody, a look-alike or any atom at the origin, and the direction in which it binds.
fn build_subject<'a>(
    builder: &mut AssemblyBuilder<'a, '_>,
    class: MoleculeClass,
    molecule: &'a Molecule,
    is_grafted: bool,
) -> (Assembly<'a>, Vector) {
    let antibody = molecule.antibodies.iter().filter(|antibody| class.matches_antibody(antibody)).choose(builder.rng);
    let random_atom = molecule.other_atoms.choose(builder.rng).map(Atom::get_position);
    let mut direction = draw_direction(builder.rng);
    let (subject, pivot) = if let Some(antibody) = antibody {
        direction = antibody.label.pose * Vector::z();
        match is_grafted {
            true => (builder.build_antibody(antibody), antibody.label.get_centre()),
            false => {
                let pivot =
                    random_atom.filter(|_| builder.rng.random_bool(0.15)).unwrap_or(antibody.label.get_centre());
                (builder.build_subject(molecule), pivot)
            }
        }
    } else if let Some(domain) = molecule.look_alikes.choose(builder.rng) {
        let subject =
            if is_grafted { builder.build_look_alike(domain, direction) } else { builder.build_subject(molecule) };
        (subject, compute_centroid(domain))
    } else {
        (builder.build_subject(molecule), random_atom.expect("a structure has atoms"))
    };
    let pose = draw_centring_pose(pivot, builder.rng);
    (subject.apply_transform(&pose), pose * direction)
}

/// Adds a random molecule in contact with `scene`, in `direction` from the origin.
fn add_neighbour<'a>(
    builder: &mut AssemblyBuilder<'a, '_>,
    scene: &mut Assembly<'a>,
    grid: &mut CollisionGrid,
    direction: Vector,
    is_weak: bool,
) {
    let plain = builder.library.draw_molecule(Plain, builder.rng).filter(|_| builder.rng.random_bool(0.7));
    let fallback_class = if builder.parameters.is_fab_only() { Unambiguous } else { Any };
    let Some(molecule) = plain.or_else(|| builder.library.draw_molecule(fallback_class, builder.rng)) else { return };
    let pivot = molecule.antibodies.first().map_or(molecule.centre, |antibody| antibody.label.get_centre());
    let neighbour = builder.build_molecule(molecule, is_weak).apply_transform(&draw_centring_pose(pivot, builder.rng));
    let shift = grid.find_contact(&neighbour, direction);
    let neighbour = neighbour.apply_transform(&shift.into());
    grid.mark_occupied(neighbour.iter_beads());
    scene.append(neighbour);
}

/// Adds the atoms of `fragment` that lie in free space in `region`, which packs more densely than rigid bodies can.
fn add_without_clashes<'a>(
    scene: &mut Assembly<'a>,
    grid: &mut CollisionGrid,
    fragment: &Fragment<'a>,
    region: Bounds,
) {
    let is_in_region = |bead: Point| (0..3).all(|axis| (region.min[axis]..region.max[axis]).contains(&bead[axis]));
    let fragment = fragment.filter_by_bead(|bead| is_in_region(bead) && !grid.is_occupied(bead));
    grid.mark_occupied(fragment.iter_beads());
    scene.fragments.push(fragment);
}

/// Replicates `unit`, which occupies `grid`, about an axis that lies in `direction` from the origin. Most such
/// particles get the streaks of an overfitted reconstruction, which have the same symmetry.
fn build_symmetric_particle<'a>(
    builder: &mut AssemblyBuilder<'a, '_>,
    mut unit: Assembly<'a>,
    grid: &CollisionGrid,
    direction: Vector,
) -> Assembly<'a> {
    let order = *[2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8].choose(builder.rng).expect("the list is not empty");
    let radial = (direction + 0.7 * draw_direction(builder.rng)).normalize();
    let axis = Unit::new_normalize(radial.cross(&draw_direction(builder.rng)));
    let rotation = Rotation::from_axis_angle(&axis, TAU / f64::from(order));
    // A rotation about an axis through `centre` is the same rotation about the origin, followed by this chord.
    let chord = radial - rotation * radial;
    let shift = grid.find_contact(&unit.clone().apply_transform(&(rotation * Pose::identity())), chord.normalize());
    let centre = Point::from(radial * shift.norm() / chord.norm());
    if builder.rng.random_bool(if unit.antibodies.is_empty() { 0.7 } else { 0.4 }) {
        add_streaks(builder, &mut unit, centre, *axis);
    }
    let mut particle = Assembly::default();
    for index in 0..order {
        let operator = Pose::rotation_wrt_point(rotation.powf(f64::from(index)), centre);
        particle.append(unit.clone().apply_transform(&operator));
    }
    particle
}

/// Adds rods of positive and negative density within `unit`, radially from `centre` or along `axis`.
fn add_streaks<'a>(builder: &mut AssemblyBuilder<'a, '_>, unit: &mut Assembly<'a>, centre: Point, axis: Vector) {
    let (rng, beads) = (&mut *builder.rng, unit.iter_beads().collect::<Vec<_>>());
    // An α-helix has the density of about 6 atoms in each spacing.
    let max_amplitude = rng.random_range(2.0..7.0) * builder.parameters.weak_occupancy.unwrap_or(1.0);
    let max_amplitude = if unit.antibodies.is_empty() { max_amplitude } else { 0.5 * max_amplitude };
    let is_radial = rng.random_bool(0.6);
    for _ in 0..rng.random_range(30..160) {
        let middle = beads.choose(rng).expect("a subject has atoms") + 7.0 * draw_normal_vector(rng);
        let mean_direction = if is_radial { (middle - centre).normalize() } else { axis };
        let direction = (mean_direction + 0.2 * draw_direction(rng)).normalize();
        let atoms = &STREAK_ATOMS[..rng.random_range(12..=STREAK_ATOMS.len())];
        let start = middle - direction * f64::from(atoms.len() as f32 * STREAK_ATOM_SPACING_ANGSTROM / 2.0);
        let fragment =
            Fragment::new(atoms, Pose::from_parts(start.into(), rotate_z_to(direction)), Disorder::uniform(1.0, 0.0));
        unit.fragments.push(Fragment {
            population: 0.0,
            amplitude: max_amplitude * rng.random_range(-0.8..1.0),
            ..fragment
        });
    }
}

/// Fills `region` with a crystal of `molecule`, which has a second, rotated copy at the centre of each cell.
fn build_lattice<'a>(builder: &mut AssemblyBuilder<'a, '_>, molecule: &'a Molecule, region: Bounds) -> Assembly<'a> {
    let pose = draw_centring_pose(molecule.centre, builder.rng);
    let unit = Fragment { pose, ..builder.build_fragment(&molecule.other_atoms, false) };
    let radius = unit.iter_beads().map(|bead| bead.coords.norm()).fold(0.0, f64::max);
    let mut scene = Assembly { fragments: vec![unit.clone()], antibodies: Vec::new() };
    let (mut grid, orientation) = (CollisionGrid::from_assembly(&scene), draw_rotation(builder.rng));
    let basis = [0, 1, 2].map(|axis| {
        let direction = (orientation * Vector::ith(axis, 1.0) + 0.25 * draw_direction(builder.rng)).normalize();
        grid.find_contact(&scene, direction) * builder.rng.random_range(0.85..1.1)
    });
    let half_turn = Rotation::from_axis_angle(&Unit::new_normalize(basis[2]), PI);
    for (rotation, cell_offset) in [(Rotation::identity(), 0.0), (half_turn, 0.5)] {
        for cell in iter_indices([2 * LATTICE_RADIUS + 1; 3]) {
            let shift: Vector =
                (0..3).map(|axis| basis[axis] * (cell[axis] as f64 - LATTICE_RADIUS as f64 + cell_offset)).sum();
            let distance = (Point::from(shift).sup(&region.min).inf(&region.max).coords - shift).norm();
            if shift != Vector::zeros() && distance < radius {
                let copy = Fragment { pose: Pose::from_parts(shift.into(), rotation) * pose, ..unit.clone() };
                add_without_clashes(&mut scene, &mut grid, &copy, region);
            }
        }
    }
    scene
}
