//! Generates labelled maps of random scenes from a set of structures.

use std::path::PathBuf;

use rand::prelude::*;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::builder::AssemblyBuilder;
use super::compose::{SubjectDistribution, compose_scene, draw_centring_pose};
use super::fragment::Assembly;
use super::frame::Frame;
use super::library::{MoleculeClass, MoleculeLibrary};
use super::molecule::Molecule;
use super::parameters::SceneParameters;
use super::render::render_scene;
use crate::antibody::ClassRecognizer;
use crate::error::{Result, ensure};
use crate::geometry::{Bounds, Kind, Point, Pose};
use crate::simulate::label::{DataSplit, LabeledMap, SampleExtent, SceneLayout};
use crate::simulate::render::MARGIN_ANGSTROM;
use crate::structure::{Structure, StructureFormat};
use crate::template::{TemplateSet, write_placed_templates};

/// One structure in this many is reserved for validation.
const VALIDATION_INTERVAL: u64 = 10;
/// A cube of at most this many voxels along each edge holds neither a complete Fab nor the context of a look-alike.
const MAX_SMALL_CROP_SIZE: usize = 32;
/// In a full map, a lattice fills a cube of this half-width.
const LATTICE_HALF_WIDTH_ANGSTROM: f64 = 70.0;
/// In a full map, dense filling extends this far from the origin along each axis.
const FILLING_HALF_WIDTH_ANGSTROM: f64 = 120.0;

/// Composes and renders random scenes.
pub struct SceneGenerator {
    /// Indexed by `DataSplit`.
    libraries: [MoleculeLibrary; 2],
}

impl SceneGenerator {
    /// Reads the structure `files`, and labels the classes of `templates`. A hash of the file name up to its first dot
    /// selects the split, so a structure keeps its split when others are added.
    pub fn read(files: &[PathBuf], templates: &TemplateSet) -> Result<SceneGenerator> {
        ensure!(files.len() > 1, InvalidDataset, "at least two structures are required, because validation needs one");
        let recognizer = ClassRecognizer::from_templates(templates);
        let read_molecule = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            let hash = xxh3_64(name.split('.').next().unwrap_or_default().as_bytes());
            Ok((
                (hash % VALIDATION_INTERVAL, hash),
                Molecule::from_structure(&Structure::read(path)?, recognizer.as_ref()),
            ))
        };
        let mut entries: Vec<_> = files.par_iter().map(read_molecule).collect::<Result<_>>()?;
        entries.sort_by_key(|&(key, _)| key);
        let validation_count = entries.partition_point(|((bucket, _), _)| *bucket == 0).clamp(1, entries.len() - 1);
        let mut validation: Vec<Molecule> = entries.into_iter().map(|(_, molecule)| molecule).collect();
        let training = validation.split_off(validation_count);
        let mut labels = training.iter().flat_map(|molecule| &molecule.antibodies).map(|antibody| antibody.label);
        ensure!(
            labels.any(|label| templates.find_template(label.kind).is_some()),
            InvalidDataset,
            "there is no {} to train on after a tenth of the structures is reserved for validation",
            templates.get_custom_kind().map_or("antibody".into(), |kind| format!("member of class `{}`", kind.name()))
        );
        Ok(SceneGenerator {
            libraries: [training, validation].map(|molecules| MoleculeLibrary::new(molecules, recognizer.is_some())),
        })
    }

    /// Creates a generator whose only molecules, in both splits, are the backbones of the bundled templates.
    pub fn from_templates() -> Result<SceneGenerator> {
        let create_molecule = |&kind: &Kind| {
            let structure =
                Structure::from_bytes(&write_placed_templates(&[(kind, Pose::identity())], StructureFormat::Cif))?;
            Ok(Molecule::from_structure(&structure, None))
        };
        let create_library = || {
            Kind::ALL
                .iter()
                .map(create_molecule)
                .collect::<Result<_>>()
                .map(|molecules| MoleculeLibrary::new(molecules, false))
        };
        Ok(SceneGenerator { libraries: [create_library()?, create_library()?] })
    }

    /// Generates one scene from the structures of `split`. The result depends only on the arguments.
    pub fn generate(&self, split: DataSplit, extent: SampleExtent, rng: &mut SmallRng) -> LabeledMap {
        let library = &self.libraries[split as usize];
        let is_small_crop = matches!(extent, SampleExtent::Cube(..=MAX_SMALL_CROP_SIZE));
        let allows_fab_only = !is_small_crop && !library.has_custom_target && library.has_class(MoleculeClass::Fab);
        let parameters = SceneParameters::draw(allows_fab_only, rng);
        let distribution = match is_small_crop {
            _ if library.has_custom_target => SubjectDistribution::CUSTOM,
            true => SubjectDistribution::SMALL_CROP,
            false if parameters.is_fab_only() => SubjectDistribution::FAB_ONLY,
            false => SubjectDistribution::DEFAULT,
        };
        let cube = match extent {
            SampleExtent::Cube(edge_length) => Some(Frame::draw_cube(edge_length, &parameters, rng)),
            SampleExtent::Whole => None,
        };
        let origin = Bounds { min: Point::origin(), max: Point::origin() };
        let region = cube
            .map_or(origin.expand_by(FILLING_HALF_WIDTH_ANGSTROM), |frame| frame.include_padding().get_scene_bounds());
        let (scene, layout) = compose_scene(&mut AssemblyBuilder { library, parameters, rng }, distribution, region);
        let frame = cube.unwrap_or_else(|| {
            let is_lattice = layout == SceneLayout::Lattice;
            let bounds =
                if is_lattice { origin.expand_by(LATTICE_HALF_WIDTH_ANGSTROM) } else { compute_map_bounds(&scene) };
            Frame::draw_around(bounds, &parameters, rng)
        });
        render_scene(&scene, layout, &frame, &parameters, rng)
    }
}

/// Renders `structure` alone at `resolution`, with a random orientation and the imaging conditions of an ordinary scene.
pub fn render_single_structure(structure: &Structure, resolution: f32, seed: u64) -> LabeledMap {
    let (rng, parameters) = (&mut SmallRng::seed_from_u64(seed), SceneParameters::for_ordinary_map(resolution));
    let (molecule, library) = (Molecule::from_structure(structure, None), MoleculeLibrary::new(Vec::new(), false));
    let pose = draw_centring_pose(molecule.centre, rng);
    let scene = AssemblyBuilder { library: &library, parameters, rng }.build_subject(&molecule).apply_transform(&pose);
    let frame = Frame::draw_around(compute_map_bounds(&scene), &parameters, rng);
    render_scene(&scene, SceneLayout::Loose, &frame, &parameters, rng)
}

fn compute_map_bounds(scene: &Assembly) -> Bounds {
    // The beads omit the outermost atoms, which are about 3 Å farther out.
    let beads = scene.iter_beads();
    Bounds::from_points(beads)
        .unwrap_or(Bounds { min: Point::origin(), max: Point::origin() })
        .expand_by(MARGIN_ANGSTROM + 3.0)
}
