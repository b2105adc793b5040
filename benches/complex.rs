//! Measures constant domains, contacts and antigen docking on simulated maps of the corpus's complexes.
//!
//! Usage: `CRAI_CORPUS=DIR cargo bench --bench complex -- [fabs|contacts|docking] [SPLIT] [ENTRY_COUNT] [SAVE_DIR]`.
//! Each antibody starts from its true pose with an error of 0.5 Å and 2°. With `SAVE_DIR`, the docking cases are saved
//! for `benches/peers/powerfit_docking.py`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crai_batch::antibody::{Antibody, ConstantDomains, find_antibodies};
use crai_batch::geometry::superpose::superpose_pairs;
use crai_batch::geometry::{Bounds, Kind, Point, Pose, Vector};
use crai_batch::map::{Grid, write_mrc};
use crai_batch::modeling::{
    AntibodyModel, AntigenChain, AntigenModel, AntigenSource, Complex, DensityMap, build_complex,
};
use crai_batch::simulate::{ImagingOptions, Scatterer, simulate_map};
use crai_batch::structure::{Atom, Chain, Structure, StructureFormat, find_structure_files, write_structure};
use rand::prelude::*;

const RESOLUTIONS: [f64; 6] = [3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
/// Larger entries are omitted, to bound the time.
const MAX_ATOM_COUNT: usize = 20_000;

/// One deposited entry, and its first antibody.
struct Case {
    name: String,
    structure: Structure,
    antibodies: Vec<Antibody>,
    resolution: f64,
    /// The kind and the perturbed pose of each antibody.
    detections: Vec<(Kind, Pose)>,
}

impl Case {
    fn read(path: &Path, index: usize) -> Option<Case> {
        let structure = Structure::read(path).unwrap();
        let antibodies = find_antibodies(&structure);
        let mut rng = StdRng::seed_from_u64(index as u64);
        let mut draw_vector = |length: f64| Vector::from_fn(|_, _| rng.random_range(-1.0..1.0)).normalize() * length;
        let perturb = |antibody: &Antibody| {
            (antibody.kind, antibody.pose * Pose::new(draw_vector(0.5), draw_vector(2f64.to_radians())))
        };
        let detections = antibodies.iter().map(perturb).collect();
        let (name, resolution) = (path.file_name()?.to_str()?[..4].to_owned(), RESOLUTIONS[index % RESOLUTIONS.len()]);
        (!antibodies.is_empty() && structure.atoms().count() <= MAX_ATOM_COUNT).then_some(Case {
            name,
            structure,
            antibodies,
            resolution,
            detections,
        })
    }

    fn simulate_grid<'a>(&self, chains: impl IntoIterator<Item = &'a Chain>) -> Grid {
        let to_scatterer = |atom: &Atom| Scatterer { position: atom.position(), weight: 1.0, b_factor: atom.b_factor };
        let atoms: Vec<_> = chains.into_iter().flat_map(|chain| &chain.atoms).map(to_scatterer).collect();
        let imaging = ImagingOptions {
            resolution: self.resolution,
            noise: 0.1,
            voxel_size: 2.0,
            box_size: None,
            level_count: None,
            seed: 1,
        };
        let (volume, origin) = simulate_map(&atoms, &imaging).unwrap();
        Grid { origin, volume }
    }

    fn list_antigen_chains(&self) -> Vec<&Chain> {
        let is_antibody =
            |index: usize| self.antibodies.iter().flat_map(Antibody::domains).any(|domain| domain.chain == index);
        self.structure
            .chains
            .iter()
            .enumerate()
            .filter(|&(index, _)| !is_antibody(index))
            .map(|(_, chain)| chain)
            .collect()
    }

    /// Returns the antigen residues within 4.5 Å of the first antibody.
    fn find_true_epitope(&self) -> BTreeSet<(String, usize)> {
        let chains = self.antibodies[0].domains().map(|domain| &self.structure.chains[domain.chain]);
        let antibody_atoms: Vec<Point> = chains.flat_map(|chain| &chain.atoms).map(Atom::position).collect();
        let is_close =
            |atom: &Atom| antibody_atoms.iter().any(|other| (other - atom.position()).norm_squared() <= 4.5 * 4.5);
        let list_contacts = |chain: &Chain| -> Vec<_> {
            let residues = chain.iter_labeled_residues().filter(|(_, atoms)| atoms.iter().any(is_close));
            residues.map(|(label, _)| (chain.name.clone(), label.first_atom)).collect()
        };
        self.list_antigen_chains().into_iter().flat_map(list_contacts).collect()
    }
}

fn build_timed(
    grid: &Grid,
    detections: &[(Kind, Pose)],
    models: &[AntibodyModel],
    antigen: AntigenSource,
) -> (Complex, f64) {
    let get_cpu_seconds = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
    };
    let start = get_cpu_seconds();
    let complex = build_complex(
        &DensityMap { grid, grid_to_map: Pose::identity() },
        detections,
        models,
        antigen,
        crai_batch::TemplateSet::bundled(),
    )
    .unwrap();
    (complex, get_cpu_seconds() - start)
}

fn compute_rmsd(pairs: impl ExactSizeIterator<Item = (Point, Point)>) -> f64 {
    let count = pairs.len() as f64;
    (pairs.map(|(a, b)| (a - b).norm_squared()).sum::<f64>() / count).sqrt()
}

fn print_mean(label: &str, values: impl Iterator<Item = f64>) {
    let values: Vec<f64> = values.collect();
    println!("{label}: {:.3} (n = {})", values.iter().sum::<f64>() / values.len() as f64, values.len());
}

/// Fits each Fab's constant domains, and then the same map without them.
fn measure_fabs(cases: impl Iterator<Item = Case>) {
    let mut results = Vec::new();
    for case in cases {
        let (antibody, detections) = (&case.antibodies[0], &case.detections[..1]);
        // A single-chain Fab cannot be cut to a bare Fv below.
        if antibody.light.as_ref().is_some_and(|light| light.chain == antibody.heavy.chain) {
            continue;
        }
        let Some(truth) = ConstantDomains::find_in_fab(&case.structure, antibody) else { continue };
        let (complex, seconds) =
            build_timed(&case.simulate_grid(&case.structure.chains), detections, &[], AntigenSource::None);
        let placed = complex.to_structure();
        let rmsd = find_antibodies(&placed).first().and_then(|fab| ConstantDomains::find_in_fab(&placed, fab)).map(
            |domains| {
                let pairs = domains.pair_ca_atoms(&truth);
                let best = superpose_pairs(&pairs);
                compute_rmsd(pairs.iter().map(|(point, _)| (*point, best * point)))
            },
        );
        let mut bare = case.structure.chains.clone();
        for domain in antibody.domains() {
            let end = bare[domain.chain].get_atom_range(domain.residues.clone()).end;
            bare[domain.chain] = bare[domain.chain].transform_residues(|atom| (atom < end).then(Pose::identity));
        }
        let is_false = build_timed(&case.simulate_grid(&bare), detections, &[], AntigenSource::None).0.antibodies[0]
            .elbow_angle
            .is_some();
        let (true_angle, fab) = (truth.compute_elbow_angle(&antibody.pose.inverse()), &complex.antibodies[0]);
        println!(
            "{} {} Å, λ {}: RMSD {rmsd:.2?}, elbow {:.0?} (true {true_angle:.0}), relative density {:.2?}, placed on the bare Fv {is_false}",
            case.name, case.resolution, truth.is_lambda, fab.elbow_angle, fab.relative_density
        );
        results.push((rmsd.is_some_and(|rmsd| rmsd < 1.5), is_false, seconds));
    }
    print_mean("Fraction within 1.5 Å", results.iter().map(|result| result.0.into()));
    print_mean("Fraction placed on bare Fvs", results.iter().map(|result| result.1.into()));
    print_mean("CPU seconds per Fab", results.iter().map(|result| result.2));
}

fn compute_f1(truth: &BTreeSet<(String, usize)>, complex: &Complex) -> f64 {
    let contacts = complex.contacts.iter().filter(|contact| contact.rank == 1);
    let predicted: BTreeSet<_> = contacts.map(|contact| (contact.chain.clone(), contact.residue.first_atom)).collect();
    2.0 * predicted.intersection(truth).count() as f64 / (predicted.len() + truth.len()) as f64
}

/// Lists contacts with the deposited antigen. The own model competes with those of the two previous entries.
fn measure_contacts(cases: impl Iterator<Item = Case>) {
    let (mut results, mut models) = (Vec::new(), Vec::new());
    for case in cases {
        let truth = case.find_true_epitope();
        if truth.len() < 5 {
            continue;
        }
        let to_antigen =
            |chain| AntigenChain { chain, bounds: compute_bounds(chain), pose: Pose::identity(), copy: None };
        let chains: Vec<_> = case.list_antigen_chains().into_iter().map(to_antigen).collect();
        let (grid, detections) = (case.simulate_grid(&case.structure.chains), &case.detections[..1]);
        models.drain(..models.len().saturating_sub(2));
        models.push(AntibodyModel::extract_all(&case.name, &case.structure).unwrap().swap_remove(0));
        let [own, consensus] =
            [&models[..], &[]].map(|models| build_timed(&grid, detections, models, AntigenSource::Placed(&chains)).0);
        let choice = own.antibodies[0].model.clone().unwrap();
        let [own_score, consensus_score] = [&own, &consensus].map(|complex| compute_f1(&truth, complex));
        println!(
            "{} {} Å {:?}: F1 {own_score:.2} with {choice:.2?}; consensus {consensus_score:.2}",
            case.name, case.resolution, detections[0].0
        );
        results.push((own_score, consensus_score, choice.margin.map(|_| choice.name.starts_with(&case.name))));
    }
    print_mean("F1 with the own model", results.iter().map(|result| result.0));
    print_mean("F1 with the consensus", results.iter().map(|result| result.1));
    print_mean("Fraction of correct model choices", results.iter().filter_map(|result| result.2.map(f64::from)));
}

fn compute_bounds(chain: &Chain) -> Bounds {
    Bounds::from_points(chain.atoms.iter().map(Atom::position)).unwrap()
}

/// Docks the chain with the most epitope residues, from a random frame, and then the previous entry's as a decoy.
fn measure_docking(cases: impl Iterator<Item = Case>, save_directory: Option<&Path>) {
    let (mut results, mut decoy) = (Vec::new(), None);
    for (case, seed) in cases.zip(0..) {
        let (epitope, chains) = (case.find_true_epitope(), case.list_antigen_chains());
        let count_contacts = |chain: &&&Chain| epitope.iter().filter(|contact| contact.0 == chain.name).count();
        let Some(chain) = chains
            .iter()
            .max_by_key(count_contacts)
            .filter(|chain| chain.residues.len() >= 60 && count_contacts(chain) > 0)
        else {
            continue;
        };
        let mut rng = StdRng::seed_from_u64(seed);
        let frame = Pose::new(Vector::repeat(30.0), Vector::from_fn(|_, _| rng.random_range(-2.0..2.0)));
        let model = Structure { chains: vec![chain.transform_residues(|_| Some(frame))], operators: Vec::new() };
        let (grid, antigen) = (case.simulate_grid(&case.structure.chains), AntigenModel::new(&model).unwrap());
        let (complex, seconds) = build_timed(&grid, &case.detections, &[], AntigenSource::Model(&antigen));
        let docking = complex.docking.unwrap();
        let compute_error =
            |pose: &Pose| compute_rmsd(chain.residues.iter().map(|residue| (residue.ca, pose * frame * residue.ca)));
        let rmsd = docking.copies.iter().map(|copy| compute_error(&copy.pose)).reduce(f64::min);
        let decoy_docking = decoy
            .as_ref()
            .and_then(|decoy| build_timed(&grid, &case.detections, &[], AntigenSource::Model(decoy)).0.docking);
        let copy_count = chains
            .iter()
            .filter(|other| other.residues.len().abs_diff(chain.residues.len()) * 20 <= chain.residues.len())
            .count();
        println!(
            "{} {} Å, {} residues: RMSD {rmsd:.2?}, copies {:.2?} of about {copy_count}, best {:.2}, threshold {:.2}, {seconds:.2} s; decoy {:.2?}",
            case.name,
            case.resolution,
            chain.residues.len(),
            docking.copies.iter().map(|copy| copy.correlation).collect::<Vec<_>>(),
            docking.best_correlation,
            docking.threshold,
            decoy_docking.as_ref().map(|decoy| (decoy.best_correlation, decoy.threshold))
        );
        if let Some(directory) = save_directory {
            let stem = directory.join(format!("{}_{}", case.name, case.resolution));
            write_mrc(std::fs::File::create(stem.with_extension("mrc")).unwrap(), &grid.volume, &grid.get_placement())
                .unwrap();
            let truth = Structure { chains: vec![(*chain).clone()], operators: Vec::new() };
            for (structure, extension) in [(&model, "model.pdb"), (&truth, "truth.pdb")] {
                std::fs::write(stem.with_extension(extension), write_structure(structure, StructureFormat::Pdb, None))
                    .unwrap();
            }
        }
        results.push((rmsd, decoy_docking.map(|decoy| !decoy.copies.is_empty()), seconds));
        decoy = Some(antigen);
    }
    print_mean("Fraction within 2 Å", results.iter().map(|result| result.0.is_some_and(|rmsd| rmsd < 2.0).into()));
    print_mean("Fraction doubtful", results.iter().map(|result| result.0.is_none().into()));
    print_mean("Fraction of decoys accepted", results.iter().filter_map(|result| result.1.map(f64::from)));
    print_mean("CPU seconds per docking", results.iter().map(|result| result.2));
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let corpus = PathBuf::from(std::env::var_os("CRAI_CORPUS").expect("CRAI_CORPUS names the unpacked corpus"));
    let mut files = find_structure_files(&[corpus.join(arguments.get(1).map_or("test", String::as_str))]).unwrap();
    files.shuffle(&mut StdRng::seed_from_u64(0));
    let entry_count = arguments.get(2).map_or(usize::MAX, |count| count.parse().unwrap());
    let iter_cases = || files.iter().enumerate().filter_map(|(index, path)| Case::read(path, index)).take(entry_count);
    let is_selected = |name: &str| arguments.first().is_none_or(|selected| selected == name);
    if is_selected("fabs") {
        measure_fabs(iter_cases());
    }
    if is_selected("contacts") {
        measure_contacts(iter_cases());
    }
    if is_selected("docking") {
        measure_docking(iter_cases(), arguments.get(3).map(Path::new));
    }
}
