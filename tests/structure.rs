//! Reading and writing structures, recognising antibodies, and the templates.

mod common;

use std::io::Write;

use common::{oracle, shared};
use crai_batch::antibody::find_antibodies;
use crai_batch::geometry::{Kind, Point, Pose, Rotation, Vector, compute_pose_error, create_pose};
use crai_batch::structure::{Structure, StructureFormat, write_structure};
use crai_batch::template::{ChainType, Template, TemplateSet, place_templates, write_placed_templates};
use rand::prelude::*;

const ATOM_COLUMNS: &str = "loop_\n_atom_site.label_atom_id\n_atom_site.label_comp_id\n_atom_site.auth_asym_id\n\
    _atom_site.auth_seq_id\n_atom_site.Cartn_x\n_atom_site.Cartn_y\n_atom_site.Cartn_z\n_atom_site.pdbx_PDB_model_num\n";

fn parse_text(text: &str) -> Structure {
    Structure::from_bytes(text.as_bytes()).unwrap()
}

fn get_error_message(bytes: &[u8]) -> String {
    let error = Structure::from_bytes(bytes).unwrap_err();
    assert_eq!(error.kind(), crai_batch::error::ErrorKind::InvalidStructure, "{error}");
    error.to_string()
}

fn count_chain_atoms(structure: &Structure) -> Vec<(&str, usize)> {
    structure.chains.iter().map(|chain| (chain.name.as_str(), chain.atoms.len())).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Returns alternating Fvs and VHHs on a lattice, with random orientations.
fn create_placements(count: usize) -> Vec<(Kind, Pose)> {
    let mut rng = StdRng::seed_from_u64(1);
    let create_placement = |i: usize| {
        let centre = [i % 12, i / 12 % 12, i / 144].map(|step| 70.0 * step as f64 - 100.0);
        (Kind::ALL[i % 2], create_pose(centre, std::array::from_fn(|_| rng.random_range(-1.0..1.0))))
    };
    (0..count).map(create_placement).collect()
}

fn assert_antibodies(structure: &Structure, placed: &[(Kind, Pose)]) {
    let found = find_antibodies(structure);
    assert_eq!(found.len(), placed.len());
    for (antibody, (kind, pose)) in found.iter().zip(placed) {
        let (distance, angle) = compute_pose_error(&antibody.pose, pose);
        assert!(antibody.kind == *kind && distance < 0.05 && angle < 0.2, "{kind:?}: {distance} Å, {angle}°");
    }
}

/// Returns the ATOM records of `placed` as one chain A, with residues numbered after `first`.
fn format_as_chain_a(placed: &[(Kind, Pose)], first: usize) -> Vec<String> {
    let text = String::from_utf8(write_placed_templates(placed, StructureFormat::Pdb)).unwrap();
    let mut number = first;
    let renamed = text.lines().filter(|line| line.starts_with("ATOM")).map(|line| {
        number += usize::from(&line[12..16] == " N  ");
        format!("{} A{:4}{}\n", &line[..20], number % 10_000, &line[26..])
    });
    renamed.collect()
}

#[test]
fn numeric_chain_names_stay_distinct() {
    let atoms = ["1", "01", "10", "1E1", "a", "A"].map(|chain| format!("CA GLY {chain} 1 0 0 0 1\n")).concat();
    let structure = parse_text(&format!("data_x\n{ATOM_COLUMNS}{atoms}"));
    assert_eq!(count_chain_atoms(&structure), [("1", 1), ("01", 1), ("10", 1), ("1E1", 1), ("a", 1), ("A", 1)]);
}

#[test]
fn chain_name_with_invalid_utf8_groups_atoms_and_is_limited_after_decoding() {
    let create_file = |name: &[u8]| {
        [b"data_x\n", ATOM_COLUMNS.as_bytes(), b"N GLY ", name, b" 1 0 0 0 1\nCA GLY ", name, b" 1 1 0 0 1\n"].concat()
    };
    assert_eq!(Structure::from_bytes(&create_file(b"\xc5")).unwrap().chains[0].residues[0].atoms, 0..2);
    assert!(get_error_message(&create_file(&[0xab; 100])).contains("exceeds the limit of 256"));
}

#[test]
fn cif_parser_accepts_unknown_values_and_embedded_quotes() {
    let text = format!(
        "\u{feff}# saved by hand\r\ndata_x\r\n_cell.length_a ?\n_symmetry.space_group_name_H-M ?\n_struct.title 'Fab at 3 Å'\n\
         _entity.details 'the 5'-end of it'\n_refine.details\n;loop_\n_atom_site.id\n;\n{ATOM_COLUMNS}\
         CA GLY A 1 1.5 -2 3e1 1 # a comment\r\n\"O5'\" G B 1\n4 5 6 1\nCA GLY A 2 ? ? ? 1\n"
    );
    let structure = parse_text(&text);
    assert_eq!(count_chain_atoms(&structure), [("A", 1), ("B", 1)]);
    assert_eq!(structure.chains[0].residues[0].ca, Point::new(1.5, -2.0, 30.0));
    assert_eq!(structure.chains[1].atoms[0].name(), b"O5'");
}

#[test]
fn only_the_first_model_is_read() {
    let cif = format!("data_x\n{ATOM_COLUMNS}CA GLY A 1 1 0 0 4\nCA GLY A 1 2 0 0 5\nCA GLY B 1 2 0 0 5\n");
    let format_atom = |x: f32| format!("ATOM      1  CA  GLY A   1    {x:8.3}   0.000   0.000\n");
    let pdb = format!("MODEL        1\n{}ENDMDL\nMODEL        2\n{}ENDMDL\n", format_atom(1.0), format_atom(2.0));
    let with_end = format!("{}END\n{}END\n", format_atom(1.0), format_atom(2.0));
    let without_endmdl = format!("MODEL        1\n{}MODEL        2\n{}", format_atom(1.0), format_atom(2.0));
    for structure in [&cif, &pdb, &with_end, &without_endmdl].map(|text| parse_text(text)) {
        assert_eq!(structure.atoms().map(|atom| atom.position().x).collect::<Vec<_>>(), [1.0]);
    }
}

#[test]
fn reader_drops_hydrogens_waters_and_alternate_conformations() {
    let structure = parse_text(
        "ATOM      1  CA ASER A   1       1.000   0.000   0.000  0.50 10.00           C\n\
         ATOM      2  CA BSER A   1       2.000   0.000   0.000  0.50 10.00           C\n\
         ATOM      3 1HB  SER A   1       3.000   0.000   0.000  1.00 10.00      1ABC 123\n\
         HETATM    4  CA BMSE A   1A      4.000   0.000   0.000  0.50 10.00           C\n\
         HETATM    5 CA    CA A 101       5.000   0.000   0.000  1.00 10.00          CA\n\
         HETATM    6  O   HOH A 102       6.000   0.000   0.000  1.00 10.00           O\n",
    );
    assert_eq!(structure.atoms().map(|atom| atom.position().x).collect::<Vec<_>>(), [1.0, 4.0, 5.0]);
    assert_eq!(structure.chains[0].residues.iter().map(|residue| residue.letter).collect::<Vec<_>>(), b"SM");
}

#[test]
fn assembly_operators_are_read_from_both_formats() {
    let names =
        (1..=3).map(|i| format!("matrix[{i}][1] matrix[{i}][2] matrix[{i}][3] vector[{i}] ")).collect::<String>();
    let names = names.split_whitespace().map(|name| format!("_pdbx_struct_oper_list.{name}\n")).collect::<String>();
    let cif = parse_text(&format!(
        "data_x\nloop_\n_pdbx_struct_assembly_gen.assembly_id\n_pdbx_struct_assembly_gen.oper_expression\n\
         _pdbx_struct_assembly_gen.asym_id_list\n1 '(1-2)(1,S)' B\n2 2 A,B\nloop_\n_pdbx_struct_oper_list.id\n{names}\
         1 1 0 0 0 0 1 0 0 0 0 1 0\n2 0 -1 0 0 1 0 0 0 0 0 1 0\nS 1 0 0 10 0 1 0 0 0 0 1 0\n\
         {ATOM_COLUMNS}CA GLY A 1 0 0 0 1\nCA GLY B 1 1 0 0 1\n"
    ));
    let pdb = parse_text(
        "REMARK 350 BIOMOLECULE: 1\nREMARK 350 APPLY THE FOLLOWING TO CHAINS: C,\nREMARK 350     AND CHAINS: B\n\
         REMARK 350   BIOMT1   2  0.000000 -1.000000  0.000000        0.00000\n\
         REMARK 350   BIOMT2   2  1.000000  0.000000  0.000000        0.00000\n\
         REMARK 350   BIOMT3   2  0.000000  0.000000  1.000000        5.00000\n\
         ATOM      1  CA  GLY A   1       0.000   0.000   0.000\nATOM      2  CA  GLY B   1       1.000   0.000   0.000\n",
    );
    let transform_ca = |structure: &Structure| -> Vec<(String, [f64; 3])> {
        assert!(structure.operators.iter().all(|operator| *operator.chains == [1]));
        let ca = structure.chains[1].residues[0].ca;
        structure
            .operators
            .iter()
            .map(|item| (item.name.clone(), (item.transform * ca).map(f64::round).into()))
            .collect()
    };
    let expected = [("1xS", [11.0, 0.0, 0.0]), ("2x1", [0.0, 1.0, 0.0]), ("2xS", [0.0, 11.0, 0.0])];
    assert_eq!(transform_ca(&cif), expected.map(|(name, position)| (name.to_owned(), position)));
    assert_eq!(transform_ca(&pdb), [("2".to_owned(), [0.0, 1.0, 5.0])]);
}

#[test]
fn invalid_file_error_names_the_cause() {
    let [cif, pdb] = [StructureFormat::Cif, StructureFormat::Pdb]
        .map(|format| write_placed_templates(&create_placements(1), format));
    let mut bad_checksum = gzip(&[b"MODEL\n", &pdb[..], b"ENDMDL\n"].concat());
    let checksum = bad_checksum.len() - 8;
    bad_checksum[checksum] ^= 1;
    let huge_range = "data_x\n_pdbx_struct_assembly_gen.oper_expression (1-4000000000)\n#\n";
    for (bytes, expected_message) in [
        (&b""[..], "no atoms"),
        (b"<html>Not found</html>", "no atoms"),
        (&vec![0; 5 << 20], "not text"),
        (&cif[..cif.len() - 30], "truncated"),
        (&pdb[..120], "truncated"),
        (&bad_checksum, "checksum"),
        (format!("data_x\n{ATOM_COLUMNS}CA GLY A 1 0 zero 0 1\n").as_bytes(), "line 11: invalid coordinate \"zero\""),
        (format!("data_x\n{ATOM_COLUMNS}CA GLY A 1 0 NaN 0 1\n").as_bytes(), "invalid atom position"),
        (huge_range.as_bytes(), "exceeds the limit of 100000"),
    ] {
        assert!(
            get_error_message(bytes).contains(expected_message),
            "{expected_message}: {}",
            get_error_message(bytes)
        );
    }
    assert!(Structure::from_bytes(&gzip(&cif)[..2000]).is_err());
    assert!(format!("{:#}", Structure::read("absent.cif".as_ref()).unwrap_err()).contains("absent.cif"));
}

#[test]
fn corrupt_file_gives_error_or_correct_pose() {
    let mut rng = StdRng::seed_from_u64(1);
    let placed = create_placements(1);
    for format in [StructureFormat::Cif, StructureFormat::Pdb] {
        let valid = write_placed_templates(&placed, format);
        let (mut error_count, mut fv_count) = (0, 0);
        for case in 0..150 {
            let mut bytes =
                valid[..if case % 2 == 0 { valid.len() } else { rng.random_range(1..valid.len()) }].to_vec();
            for _ in 0..rng.random_range(0..4) {
                *bytes.choose_mut(&mut rng).unwrap() = *b"\n ;'\"_#?.-9e\xff".choose(&mut rng).unwrap();
            }
            let Ok(structure) = Structure::from_bytes(&bytes) else {
                error_count += 1;
                continue;
            };
            let found = find_antibodies(&structure);
            assert!(found.len() <= 1 && found.iter().all(|item| item.pose.to_matrix().iter().all(|v| v.is_finite())));
            for antibody in found.iter().filter(|antibody| antibody.kind == Kind::Fv) {
                assert!(compute_pose_error(&antibody.pose, &placed[0].1).0 < 1.0, "{format:?}, case {case}");
                fv_count += 1;
            }
        }
        assert!(error_count >= 30 && fv_count >= 30, "{format:?}: {error_count} errors, {fv_count} Fvs");
    }
}

/// Returns the ATOM records of `placed`, with chain ids from A.
fn format_atom_records(placed: &[(Kind, Pose)]) -> String {
    let text = String::from_utf8(write_placed_templates(placed, StructureFormat::Pdb)).unwrap();
    text.split_inclusive('\n').filter(|line| line.starts_with("ATOM")).collect()
}

/// Returns the three records of `transform`. `format_prefix` takes the row number, and `suffix` follows the values.
fn format_matrix_records(transform: &Pose, format_prefix: impl Fn(usize) -> String, suffix: &str) -> String {
    let matrix = transform.to_matrix();
    let format_row = |row: usize| {
        let [a, b, c, shift] = [0, 1, 2, 3].map(|column| matrix[(row, column)]);
        format!("{}{a:10.6}{b:10.6}{c:10.6}{shift:15.5}{suffix}\n", format_prefix(row + 1))
    };
    (0..3).map(format_row).collect()
}

/// Returns rotations by 0°, 120° and 240° about an axis that does not pass through the origin.
fn create_c3_transforms() -> [Pose; 3] {
    let rotate = |degrees: f64| Rotation::from_scaled_axis(Vector::z() * degrees.to_radians());
    [0.0, 120.0, 240.0].map(|degrees| Pose::rotation_wrt_point(rotate(degrees), Point::new(10.0, 20.0, 0.0)))
}

/// Returns a file with one VHH, two NCS copies to generate, and one NCS operator that is marked as given.
fn create_ncs_pdb() -> String {
    let [identity, second, third] = create_c3_transforms();
    let operators = [(identity, "    1"), (second, ""), (third, ""), (Pose::translation(90.0, 0.0, 0.0), "    1")];
    let format_operator = |((transform, flag), id): ((Pose, &str), u32)| {
        format_matrix_records(&transform, |row| format!("MTRIX{row}{id:4}"), flag)
    };
    operators.into_iter().zip(1..).map(format_operator).collect::<String>()
        + &format_atom_records(&[(Kind::Vhh, create_placements(1)[0].1)])
}

#[track_caller]
fn assert_c3_copies(structure: &Structure, expected_names: [&str; 2]) {
    assert_eq!(structure.operators.iter().map(|operator| &operator.name).collect::<Vec<_>>(), expected_names);
    for (operator, expected) in structure.operators.iter().zip(&create_c3_transforms()[1..]) {
        let (distance, angle) = compute_pose_error(&operator.transform, expected);
        assert!(distance < 0.02 && angle < 0.02 && *operator.chains == [0], "{operator:?}");
    }
}

#[test]
fn mtrix_copies_are_generated_once() {
    assert_c3_copies(&parse_text(&create_ncs_pdb()), ["ncs2", "ncs3"]);
    let biomt = format_matrix_records(&create_c3_transforms()[1], |row| format!("REMARK 350   BIOMT{row}   2"), "");
    let with_assembly = format!("REMARK 350 APPLY THE FOLLOWING TO CHAINS: A\n{biomt}{}", create_ncs_pdb());
    assert_c3_copies(&parse_text(&with_assembly), ["2", "ncs3"]);
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn ncs_copies_match_gemmi_in_both_formats() {
    let directory = tempfile::tempdir().unwrap();
    let [pdb_path, cif_path] = ["ncs.pdb", "ncs.cif"].map(|name| directory.path().join(name));
    std::fs::write(&pdb_path, create_ncs_pdb()).unwrap();
    let expected: Vec<[f64; 3]> = serde_json::from_str(&oracle("ncs.py", &[&pdb_path, &cif_path])).unwrap();
    for structure in [pdb_path, cif_path].map(|path| Structure::read(&path).unwrap()) {
        let first_atom = structure.chains[0].atoms[0].position();
        let copies = structure.operators.iter().map(|operator| operator.transform * first_atom);
        let actual: Vec<Point> = std::iter::once(first_atom).chain(copies).collect();
        assert_eq!((actual.len(), expected.len()), (3, 3));
        assert!(actual.iter().zip(&expected).all(|(a, &b)| (a - Point::from(b)).norm() < 0.01), "{actual:?}");
    }
}

#[test]
fn assembly_models_are_copies_and_ensemble_models_are_not() {
    let pose = create_placements(1)[0].1;
    let models = create_c3_transforms().map(|transform| format_atom_records(&[(Kind::Vhh, transform * pose)]));
    let join_models =
        |models: &[String]| models.iter().map(|model| format!("MODEL\n{model}ENDMDL\n")).collect::<String>();
    assert_c3_copies(&parse_text(&join_models(&models)), ["model2", "model3"]);

    let other_chain = format_atom_records(&[(Kind::Vhh, Pose::identity())]).replace(" A ", " B ");
    let assembly = parse_text(&join_models(&[models[0].clone(), models[1].clone(), other_chain.clone()]));
    assert_eq!((assembly.chains.len(), assembly.operators.len()), (2, 1));

    // The second half of the chain is displaced.
    let half_length = models[0].len() / 2 / 79 * 79;
    let conformer = format!("{}{}", &models[0][..half_length], &models[1][half_length..]);
    for later_model in [conformer, models[0].clone(), other_chain] {
        let ensemble = parse_text(&join_models(&[models[0].clone(), later_model]));
        assert_eq!((ensemble.chains.len(), ensemble.operators.len()), (1, 0));
    }
}

#[test]
fn written_structure_round_trips_with_ligands_and_numbering() {
    let original = parse_text(
        "ATOM      1  CA  SER A  -3       1.000   2.000   3.000  1.00 10.50           C\n\
         ATOM      2  CA  MSE A 100A      4.000   0.000   0.000  1.00 20.00           C\n\
         ATOM      3 SE   MSE A 100A      4.500   0.000   0.000  1.00 20.00          SE\n\
         HETATM    4 ZN    ZN A 201       5.000   0.000   0.000  1.00 30.00          ZN\n\
         ATOM      5  O5'  DG b   1    -999.500   0.000   0.000  1.00 40.00           O\n",
    );
    let numbers: Vec<_> = original.chains[0].labels.iter().map(|label| (label.number, label.insertion_code)).collect();
    assert_eq!(numbers, [(-3, None), (100, Some(b'A')), (201, None)]);
    for format in [StructureFormat::Cif, StructureFormat::Pdb] {
        let copy = Structure::from_bytes(&write_structure(&original, format, None)).unwrap();
        assert_eq!(format!("{copy:?}"), format!("{original:?}"), "{format:?}");
    }
}

#[test]
fn pdb_cell_and_terminator_records_are_complete() {
    let bytes =
        write_structure(&place_templates(&create_placements(2)), StructureFormat::Pdb, Some([100.0, 200.5, 300.0]));
    let text = String::from_utf8(bytes).unwrap();
    let records: Vec<_> = text.lines().filter(|line| !line.starts_with("ATOM")).collect();
    assert!(records.len() == 5 && records.iter().all(|record| record.len() == 80), "{records:?}");
    assert_eq!(records[0].trim_end(), "CRYST1  100.000  200.500  300.000  90.00  90.00  90.00 P 1           1");
    let last_atom = text.lines().rfind(|line| line.starts_with("ATOM")).unwrap();
    let next_serial = last_atom[6..11].trim().parse::<u32>().unwrap() + 1;
    assert_eq!(records[3].trim_end(), format!("TER   {next_serial:5}      {}", &last_atom[17..26]));
}

#[test]
fn placed_templates_round_trip() {
    let placed = create_placements(50);
    for format in [StructureFormat::Cif, StructureFormat::Pdb] {
        assert_antibodies(&Structure::from_bytes(&gzip(&write_placed_templates(&placed, format))).unwrap(), &placed);
    }
}

#[test]
fn a_million_atoms_are_read_and_recognised() {
    let placed = create_placements(1200);
    let structure = Structure::from_bytes(&write_placed_templates(&placed, StructureFormat::Cif)).unwrap();
    assert!(structure.atoms().count() > 1_000_000);
    assert_antibodies(&structure, &placed);
}

#[test]
fn domains_on_one_chain_are_each_found_and_paired() {
    for count in [1, 30] {
        let placed = create_placements(count);
        assert_antibodies(&parse_text(&format_as_chain_a(&placed, 0).concat()), &placed);
    }
}

#[test]
fn megabody_is_recognised_as_vhh() {
    let placed = [(Kind::Vhh, create_placements(1)[0].1)];
    let mut lines = format_as_chain_a(&placed, 0);
    let after_first_strand = lines.iter().position(|line| line[22..26].trim() == "14").unwrap();
    let scaffold = (0..400).map(|i| {
        let name = ["LEU", "ASN", "LYS", "ALA", "ASP", "THR", "GLN"][i * i % 7];
        format!("ATOM      1  CA  {name} A{:4}    {:8.3} 300.000 300.000\n", 1000 + i, i as f32)
    });
    lines.splice(after_first_strand..after_first_strand, scaffold);
    assert_antibodies(&parse_text(&lines.concat()), &placed);
}

#[test]
fn unpaired_light_domain_is_not_an_antibody() {
    let mut structure =
        Structure::from_bytes(&write_placed_templates(&create_placements(1), StructureFormat::Cif)).unwrap();
    structure.chains.retain(|chain| chain.name == "L1");
    assert!(find_antibodies(&structure).is_empty());
}

#[test]
fn bundled_digest_identifies_the_template_file() {
    let expected = xxhash_rust::xxh3::xxh3_64(&TemplateSet::bundled().to_bytes());
    assert_eq!(TemplateSet::get_bundled_digest(), format!("{expected:016x}"));
}

#[test]
fn template_density_is_centred_and_sums_to_atom_count() {
    for (kind, atoms) in [(Kind::Fv, 1650.0..1850.0), (Kind::Vhh, 850.0..1000.0)] {
        let Template { density, origin, .. } = Template::for_kind(kind);
        let total = f64::from(density.data.iter().sum::<f32>());
        let weighted = crai_batch::geometry::iter_indices(density.size).map(|index| {
            (origin.coords + Template::VOXEL_SIZE * Vector::from(index.map(|i| i as f64)))
                * f64::from(density.get_value(index))
        });
        let centre = weighted.sum::<Vector>() / total;
        assert!(atoms.contains(&total) && centre.norm() < 3.0, "{kind:?}: {total} atoms around {centre}");
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn gemmi_reads_placed_templates_with_ideal_geometry() {
    let (directory, placed) = (tempfile::tempdir().unwrap(), create_placements(180));
    for format in [StructureFormat::Cif, StructureFormat::Pdb] {
        let path = directory.path().join("placed").with_extension(format.extension());
        std::fs::write(&path, write_structure(&place_templates(&placed), format, Some([840.0, 850.0, 160.0]))).unwrap();
        let report: serde_json::Value = serde_json::from_str(&oracle("placed.py", &[path])).unwrap();
        let get_numbers = |key: &str| -> Vec<f64> { serde_json::from_value(report[key].clone()).unwrap() };
        let names: std::collections::HashSet<String> = serde_json::from_value(report["chains"].clone()).unwrap();
        assert_eq!((names.len(), &report["peptides"]), (270, &270.into()));
        assert_eq!(get_numbers("cell"), [840.0, 850.0, 160.0, 90.0, 90.0, 90.0]);
        assert!(format == StructureFormat::Pdb || report["declared_peptide_entities"] == 3, "{report}");
        let last = placed[179].1 * Template::for_kind(Kind::Vhh).backbone[0].ca();
        assert!((Point::from_slice(&get_numbers("last_ca")) - last).norm() < 0.002);
        for (key, expected_range) in [
            ("N-CA", 1.44..1.48),
            ("CA-C", 1.505..1.545),
            ("C-O", 1.21..1.25),
            ("C-N", 1.31..1.35),
            ("CA-CB", 1.51..1.55),
            ("N-CA-C", 108.0..114.5),
            ("N-CA-CB", 108.0..113.0),
            ("C-N-CA", 119.0..129.0),
            ("omega_deviation", 0.0..5.0),
            ("chirality", 115.0..130.0),
            ("unbonded", 2.5..4.0),
        ] {
            assert!(get_numbers(key).iter().all(|value| expected_range.contains(value)), "{key}: {report}");
        }
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn public_files_match_their_index() {
    let index = std::fs::read_to_string(shared("structures/index.tsv")).unwrap();
    assert!(index.lines().count() > 1);
    for line in index.lines().skip(1) {
        let cells: Vec<_> = line.split('\t').collect();
        let structure = Structure::read(&shared("structures").join(cells[0])).unwrap();
        let found = find_antibodies(&structure);
        let [fv, vhh] = Kind::ALL.map(|kind| found.iter().filter(|antibody| antibody.kind == kind).count());
        assert_eq!([structure.atoms().count(), fv, vhh].map(|count| count.to_string()), cells[1..4], "{line}");
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn templates_are_in_the_published_frame() {
    let frame = std::fs::read_to_string(shared("published-crai/frame.tsv")).unwrap();
    assert_eq!(frame.lines().count(), 16);
    for line in frame.lines().skip(1) {
        let cells: Vec<_> = line.split('\t').collect();
        let position = Point::from([3, 4, 5].map(|i| cells[i].parse().unwrap()));
        let backbone = &Template::for_kind(Kind::from_name(cells[0]).unwrap()).backbone;
        let nearest =
            backbone.iter().min_by(|a, b| (a.ca() - position).norm().total_cmp(&(b.ca() - position).norm())).unwrap();
        assert!((nearest.ca() - position).norm() < 1.0 && b"CWFT".contains(&nearest.letter), "{line}: {nearest:?}");
        assert_eq!(nearest.chain_type == ChainType::Heavy, cells[1] == "VH");
    }
}
