//! Tests of inputs in the forms that users provide them.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::write::GzEncoder;
use rand::prelude::*;
use tempfile::TempDir;

use super::{ExclusionReason, parse_manifest, parse_rows, read_inputs};
use crate::error::{ErrorKind, LimitExceeded, Result};
use crate::schema::count::CandidateCount;
use crate::schema::csv::write_csv;
use crate::schema::input::{ChainPair, InputEntry, Source, StructureSource};

struct TestDirectory(TempDir);

impl TestDirectory {
    fn with_files(files: &[&str]) -> TestDirectory {
        let directory = TestDirectory(tempfile::tempdir().unwrap());
        files.iter().for_each(|name| drop(directory.write_file(name, [0; 8])));
        directory
    }

    fn get_path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(Path::new(&self.get_path(name)).parent().unwrap()).unwrap();
        fs::write(self.get_path(name), content).unwrap();
        self.get_path(name)
    }

    fn read_manifest(&self, content: impl AsRef<[u8]>) -> Result<Vec<InputEntry>> {
        read_entries(&[self.write_file("manifest.csv", content)])
    }
}

fn read_entries(inputs: &[String]) -> Result<Vec<InputEntry>> {
    read_inputs(inputs).map(|inputs| inputs.entries)
}

fn parse_text(content: &str) -> Vec<InputEntry> {
    TestDirectory::with_files(&[]).read_manifest(content).unwrap()
}

fn get_ids(entries: &[InputEntry]) -> Vec<&str> {
    entries.iter().map(|entry| &*entry.id).collect()
}

fn create_pdb_source(id: &str) -> StructureSource {
    Source::Archive(id.parse().unwrap())
}

#[test]
fn all_columns_are_parsed_and_paths_are_relative_to_manifest() {
    let directory = TestDirectory::with_files(&[]);
    let text = "id,map,structure,resolution,voxel_size,count,min_level,Lab note\n\
                007,maps/a.mrc,../a.cif,3.1,1.05,2,-0.5,\"good, mostly\"\n";
    let expected = InputEntry {
        structures: vec![Source::File(directory.get_path("a.cif").into())],
        resolution: Some(3.1),
        voxel_size: Some(1.05),
        count: Some(CandidateCount::Total(2)),
        min_level: Some(-0.5),
        extra: BTreeMap::from([("Lab note".into(), "good, mostly".into())]),
        ..InputEntry::new("007".into(), Source::File(directory.get_path("sub/maps/a.mrc").into()))
    };
    assert_eq!(read_entries(&[directory.write_file("sub/list.csv", text)]).unwrap(), [expected]);
}

#[test]
fn default_id_includes_structure_only_if_map_has_several() {
    let entries =
        parse_text("map,pdb\n57,\n./x/a.mrc,\nx\\b.mrc,\nEMD-1234,1ABC\nemd_1234,2abc\n1234.0,m/b.cif.gz\n../c.map,\n");
    let expected = ["EMD-0057", "x/a.mrc", "x/b.mrc", "EMD-1234_1abc", "EMD-1234_2abc", "EMD-1234_b", "../c.map"];
    assert_eq!(get_ids(&entries), expected);
}

#[test]
fn row_with_column_names_as_values_is_not_a_header() {
    for header in ["map,source,model", "#map,source,model", "EMDB\nmap,source,model"] {
        let entries = parse_text(&format!("{header}\na.mrc,EMDB,PDB\n1234,EMDB,PDB\nb.map.gz,own,MRC,\n"));
        assert_eq!(get_ids(&entries), ["a.mrc", "EMD-1234", "b.map.gz"], "{header}");
    }
}

#[test]
fn emdb_numbers_accept_spreadsheet_number_formats() {
    let entries = parse_text("mrc;pdb\n29,731;\n8.216;\n33\u{a0}667;\n57,00;\n");
    assert_eq!(get_ids(&entries), ["EMD-29731", "EMD-8216", "EMD-33667", "EMD-0057"]);
}

#[test]
fn search_export_row_gives_one_entry_with_all_models() {
    let entries =
        parse_text("emdb_id,title,resolution,fitted_pdbs\nEMD-2810,\"A, b\",9.0,\"4d5n,4d5l\"\nEMD-0001,C,,\n");
    assert_eq!(get_ids(&entries), ["EMD-2810", "EMD-0001"]);
    assert_eq!(entries[0].structures, [create_pdb_source("4d5l"), create_pdb_source("4d5n")]);
    assert_eq!((entries[1].resolution, entries[1].structures.len()), (None, 0));
}

#[test]
fn rows_with_same_map_and_structure_are_merged() {
    let entries =
        parse_text(",pdb,Hchain,Lchain,date,mrc\n3,1abc,H,L,07/12/23,911\n4,2abc,N,,x,912\n5,1abc,D,NA,07/12/23,911\n");
    assert_eq!(get_ids(&entries), ["EMD-0911", "EMD-0912"]);
    let create_pair =
        |heavy: &str, light: Option<&str>| ChainPair { heavy: heavy.into(), light: light.map(Into::into) };
    assert_eq!(entries[0].chain_pairs, [create_pair("H", Some("L")), create_pair("D", None)]);
    let extra = [("Hchain", "H;D"), ("Lchain", "L;NA"), ("date", "07/12/23")];
    assert_eq!(entries[0].extra, extra.map(|(key, value)| (key.into(), value.into())).into());
}

#[test]
fn invalid_or_ambiguous_input_is_rejected_with_line_number() {
    let cases = [
        ("id,map\na,1.mrc\n\na,2.mrc\n", "two inputs have the id `a`"),
        ("map,count\n1.mrc,1\n1.mrc,2\n", "line 3 name the same map with a `count` of 1 and of 2"),
        ("map,count\n1.mrc,1.5\n", "line 2: column `count`: `1.5` is not a whole number"),
        ("map,Count\n1.mrc,152340\n", "line 2: column `Count`: `152340` is not a whole number of antibodies"),
        ("map,Count\n1.mrc,0\n", "line 2: column `Count`: `0` is not"),
        ("map,Count\n1.mrc,\"12,000\"\n", "line 2: column `Count`: `12,000` is not"),
        ("map,Count\n1.mrc,12.000\n", "line 2: column `Count`: `12.000` is not"),
        ("map,Pixel size (nm)\n1.mrc,0.1\n", "line 1: the column `Pixel size (nm)` is not a voxel size in Å"),
        ("map,grid\n1.mrc,gold\n2.mrc,\"\n3.mrc,\"\n", "line 3: a quote here encloses the rows below it"),
        ("id,grid,map\nx,\",2.mrc\ny,\",3.mrc\n", "line 2: a quote here encloses"),
        ("id,map\nw,1.mrc\nx,\"\ny,\"\n", "line 3: a quote here encloses"),
        ("map,note\n1.mrc,\"open\n2.mrc,5\"\n", "line 2: a quote here encloses"),
        ("map,note\n1.mrc,x\n#REF!,y\n", "line 3: the map is the spreadsheet error `#REF!`"),
        ("id,map\nx,1.mrc\n#A1,,note\n", "line 3: the row has more cells"),
        ("1.mrc\nid,map\nx,2.mrc\n", "line 1: the line names a map but is above the header"),
        ("map,voxel_size\n1.mrc,0\n", "0 is not a voxel size"),
        ("map,voxel_size\n1.mrc,1 nm\n", "`1 nm` is not a length in Å"),
        ("map,min_level\n1.mrc,inf\n", "`inf` is not a number"),
        ("map;min_level\n1.mrc;1,500\n", "`1,500` could be 1.500 or 1500"),
        ("map,resolution\n1.mrc,3,5\n", "line 2: the row has more cells than the header's 2"),
        ("id,map\na,\n", "line 2: the row names no map"),
        ("map,note\n1.mrc,\"open\n2.mrc,x\n", "line 2: a quote is never closed"),
        ("map,note\n1.mrc,\"open\n2.mrc,\"x\"\n", "line 2: a quote is never closed"),
        ("map,pdb\n1.mrc,7.00E+23\n", "a spreadsheet converted to a number"),
        ("map,Map\n1.mrc,2.mrc\n", "the column `Map` occurs twice"),
        ("file\n1.mrc\n", "no header that names a `map` column"),
        ("", "no header"),
        ("map\n\n", "names no maps"),
    ];
    for (text, message) in cases {
        let error = TestDirectory::with_files(&[]).read_manifest(text).unwrap_err().to_string();
        assert!(error.contains(message) && error.contains("manifest.csv"), "{text:?}: {error}");
    }
}

/// Serializes `table` with a random separator, column order, quoting, title, line ending and encoding.
fn serialize_randomly(rng: &mut StdRng, table: &[Vec<String>]) -> Vec<u8> {
    let separator = *[",", ";", "\t", "|"].choose(rng).unwrap();
    let padding = *["", " "].choose(rng).unwrap();
    let mut order: Vec<usize> = (0..table[0].len()).collect();
    order.shuffle(rng);
    let titles = ["Screen of March", "Map", "EMDB, 2026", "# map,id", "sep=;", "", "\"Exported\",\"today\""];
    let mut lines: Vec<String> = (0..rng.random_range(0..3)).map(|_| (*titles.choose(rng).unwrap()).into()).collect();
    for (index, row) in table.iter().enumerate() {
        let cells = order.iter().map(|&column| {
            let mut cell = row[column].clone();
            if index == 0 && cell != "note" && rng.random() {
                cell = cell.to_uppercase().replace('_', " ");
            } else if cell.parse::<f64>().is_ok() && rng.random() {
                cell = cell.replace('.', ",");
            }
            let needs_quotes = cell.contains(['"', '\n']) || cell.contains(separator);
            if needs_quotes || rng.random() {
                format!("{padding}\"{}\"", cell.replace('"', "\"\""))
            } else {
                cell + padding
            }
        });
        lines.push(cells.collect::<Vec<_>>().join(separator));
        let ignored_lines = [String::new(), "  ".into(), separator.repeat(3), "# an \"aside, here".into()];
        lines.extend(ignored_lines.choose(rng).cloned().filter(|_| rng.random_bool(0.2)));
    }
    let text = lines.join(["\n", "\r\n", "\r"].choose(rng).unwrap());
    match rng.random_range(0..3) {
        0 => text.into(),
        1 => format!("\u{feff}{text}\n").into(),
        _ => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    }
}

#[test]
fn entries_are_independent_of_csv_dialect_and_encoding() {
    let (directory, mut rng) = (TestDirectory::with_files(&[]), StdRng::seed_from_u64(1));
    for _ in 0..500 {
        let mut table = vec![["id", "map", "voxel_size", "note"].map(String::from).to_vec()];
        let mut expected = Vec::new();
        for row in 0..rng.random_range(1..5) {
            let note = *["plain", "a, b; c|d", "5\" \"tall\"", "two\n\n# lines", "Å 抗体"].choose(&mut rng).unwrap();
            let (id, map, voxel_size) =
                (format!("e {row}"), format!("é {row}.mrc"), f64::from(rng.random_range(1..999)) / 100.0);
            table.push(vec![id.clone(), map.clone(), voxel_size.to_string(), note.into()]);
            let extra = BTreeMap::from([("note".into(), note.into())]);
            expected.push(InputEntry {
                voxel_size: Some(voxel_size),
                extra,
                ..InputEntry::new(id, Source::File(directory.get_path(&map).into()))
            });
        }
        let bytes = serialize_randomly(&mut rng, &table);
        assert_eq!(directory.read_manifest(&bytes).unwrap(), expected, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn random_text_gives_error_or_unique_ids() {
    let (directory, mut rng) = (TestDirectory::with_files(&[]), StdRng::seed_from_u64(2));
    let tokens =
        ["\n", "\n", ",", ",", "\"", "#", "1", "a", "1abc", "_", "EMD-1", "é", "..", "/", "\0", " ", "http://", "@"];
    let mut accepted_count = 0;
    for _ in 0..3000 {
        let body: String = (0..rng.random_range(0..20)).map(|_| *tokens.choose(&mut rng).unwrap()).collect();
        if let Ok(entries) = directory.read_manifest(format!("map,pdb,id,count\n{body}")) {
            assert_eq!(get_ids(&entries).iter().collect::<HashSet<_>>().len(), entries.len());
            accepted_count += 1;
        }
    }
    assert!(accepted_count > 500);
}

#[test]
fn directory_scan_is_recursive_and_excludes_half_maps_masks_and_hidden_files() {
    let files = ["b.MRC", "x/a.map.gz", "x/a_half_map_1.map.gz", "mask.mrc", "._b.mrc", ".trash/c.mrc", "notes.txt"];
    let directory = TestDirectory::with_files(&files);
    for name in ["results/entries/empty.parquet", "results/occupancy/b.mrc"] {
        directory.write_file(name, "");
    }
    std::os::unix::fs::symlink(directory.get_path(""), directory.get_path("x/loop")).unwrap();
    std::os::unix::fs::symlink("nowhere", directory.get_path("gone.mrc")).unwrap();
    assert_eq!(get_ids(&read_entries(&[directory.get_path("")]).unwrap()), ["b.MRC", "gone.mrc", "x/a.map.gz"]);
    let expected = ["mask.mrc", "x/a_half_map_1.map.gz"].map(|id| (id.to_owned(), ExclusionReason::NotFullMap));
    assert_eq!(read_inputs(&[directory.get_path("")]).unwrap().excluded_paths, expected);
    assert_eq!(read_entries(&[directory.get_path("mask.mrc")]).unwrap().len(), 1);
}

#[test]
fn equal_file_names_in_two_directories_get_distinct_ids() {
    let directory = TestDirectory::with_files(&["job1/run.mrc", "job2/run.mrc"]);
    let entries = read_entries(&[directory.get_path("job1"), directory.get_path("job2")]).unwrap();
    assert_eq!(get_ids(&entries), ["job1/run.mrc", "job2/run.mrc"]);
}

#[test]
fn map_in_several_inputs_gives_one_entry() {
    let directory = TestDirectory::with_files(&["a.mrc"]);
    let manifest = directory.write_file("list.csv", "map,pdb\na.mrc,1abc\nEMD-57,\n");
    let entries = read_entries(&[directory.get_path("."), manifest, "emd_0057".into()]).unwrap();
    assert_eq!(get_ids(&entries), ["a.mrc", "EMD-0057"]);
    assert_eq!(entries[0].structures, [create_pdb_source("1abc")]);
}

#[test]
fn invalid_argument_error_names_the_file_type() {
    let directory = TestDirectory::with_files(&[
        "list.csv.bz2",
        "list.xlsx",
        "7mjs.cif.gz",
        "masks/mask.mrc",
        "empty/notes.txt",
        "volume.dat",
    ]);
    let cases = [
        ("list.csv.bz2", "decompress it, or use gzip"),
        ("list.xlsx", "save it as CSV"),
        ("7mjs.cif.gz", "is a structure"),
        ("masks", "only half maps, masks"),
        ("empty", "contains no maps"),
        ("typo.csv", "does not exist"),
    ];
    for (name, message) in cases {
        assert!(read_entries(&[directory.get_path(name)]).unwrap_err().to_string().contains(message), "{name}");
    }
    let entries = read_entries(&[directory.get_path("volume.dat")]).unwrap();
    assert_eq!(entries[0].map, Source::File(directory.get_path("volume.dat").into()));
}

#[test]
fn url_secrets_are_absent_from_ids_extra_columns_and_errors() {
    let url = "https://me:s3cret@example.org/a.map?key=s3cret#access_token=s3cret";
    let entries = parse_text(&format!("map,id,note\n{url},,see {url} too\nb.mrc,s3://me:s3cret@bucket/b,"));
    assert_eq!(entries[0].map, Source::Url(url.into()));
    assert_eq!(entries[0].extra["note"], format!("see {} too", entries[0].id));
    assert!(!format!("{entries:?}").contains("s3cret"));
    let error = parse_manifest(format!("map,count\na.mrc,{url}").as_bytes(), Path::new("/")).unwrap_err();
    assert!(!error.to_string().contains("s3cret"), "{error}");
}

#[test]
fn ids_that_start_with_hash_are_not_comments() {
    let text = "id,map\n#1,a.mrc\n#A1,b.mrc\n\"#B2\",c.mrc\n#REF!,d.mrc\n\"# 3\",e.mrc\n#C3,volume\n\
                # later,f.mrc\n#controls,\n\"# quoted, g.mrc\",\n#todo, check these\n#id,map\n";
    assert_eq!(get_ids(&parse_text(text)), ["#1", "#A1", "#B2", "#REF!", "# 3", "#C3"]);
    assert_eq!(get_ids(&parse_text("#,map\n1,a.mrc\n#,map\n")), ["a.mrc"]);
    assert_eq!(get_ids(&parse_text("# id,map\nx,a.mrc\n")), ["x"]);
    let directory = TestDirectory::with_files(&["#b.mrc"]);
    assert_eq!(get_ids(&directory.read_manifest("map\n#a.mrc\n#b.mrc\n").unwrap()), ["#b.mrc"]);
}

#[test]
fn concatenated_manifests_retain_all_rows() {
    let manifests = [
        ("map\na.mrc\n", "a.mrc"),
        ("id,map,resolution\nb,b.mrc,3.1\n", "b"),
        ("\u{feff}EMDB;ID\r\n1234;c\r\n", "c"),
        ("id\tmap\nd\td.mrc\n", "d"),
    ];
    for (first_text, first_id) in manifests {
        for (second_text, second_id) in manifests.into_iter().filter(|(_, id)| *id != first_id) {
            assert_eq!(get_ids(&parse_text(&format!("{first_text}{second_text}"))), [first_id, second_id]);
        }
    }
}

#[test]
fn pixel_size_columns_set_voxel_size() {
    for name in ["pixel_size", "apix", "AngPix", "Pixel size (Å/px)", "pixel_size_A", "voxelSize [angstrom]"] {
        let entry = parse_text(&format!("map,{name}\na.mrc,1.06\n")).remove(0);
        assert_eq!((entry.voxel_size, entry.extra.len()), (Some(1.06), 0), "{name}");
    }
    let entry = parse_text("map,apix,voxel_size\na.mrc,0.53,1.06 Å/px\n").remove(0);
    assert_eq!((entry.voxel_size, &*entry.extra["apix"]), (Some(1.06), "0.53"));
}

#[test]
fn written_csv_is_read_back_exactly() {
    let mut rng = StdRng::seed_from_u64(3);
    let tokens = ["#", "=", "-", "+", "@", "'", "\"", ",", ";", " ", "\t", "\n", "1", "a.mrc", "map", "REF!"];
    let mut generate_text = || (0..rng.random_range(1..6)).map(|_| *tokens.choose(&mut rng).unwrap()).collect();
    for _ in 0..3000 {
        let [id, note]: [String; 2] = [generate_text(), generate_text()];
        let mut bytes = Vec::new();
        write_csv(&mut bytes, b',', &["id", "map", "note"], [[&id, "a.mrc", &note], ["last", "b.mrc", "x"]]).unwrap();
        let entries = parse_manifest(&bytes, Path::new("/nonexistent")).unwrap();
        assert_eq!((get_ids(&entries), &entries[0].extra["note"]), (vec![&*id, "last"], &note));
    }
}

#[test]
fn in_memory_rows_equal_manifest_rows() {
    let (columns, base_directory) = (["Map", "pdb", "note"], Path::new("/nonexistent"));
    let entries = parse_rows(&columns, [["57", "1ABC", "a, b"], [" a.mrc", "", ""]], base_directory).unwrap();
    assert_eq!(entries, parse_manifest(b"Map,pdb,note\n57,1ABC,\"a, b\"\na.mrc,,\n", base_directory).unwrap());
    let error = parse_rows(&columns, [["57"], [""]], base_directory).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidManifest);
    assert!(error.to_string().starts_with("row 2: the row names no map"), "{error}");
}

fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn gzipped_manifest_is_decompressed() {
    let directory = TestDirectory::with_files(&[]);
    let manifest = directory.write_file("list.csv.gz", compress(b"id,map\nx,a.mrc\n"));
    assert_eq!(get_ids(&read_entries(&[manifest]).unwrap()), ["x"]);
}

#[test]
fn manifest_past_a_limit_is_rejected() {
    for (bytes, subject) in [
        (compress(&[b'a'; 1 << 20]).repeat(5000), "the manifest's size in bytes"),
        (vec![b'\n'; 5_000_001], "the number of lines"),
        (format!("map{}\n", ",".repeat(1 << 20)).into(), "the line's length in bytes"),
        (format!("map,{}\na.mrc\n", "x".repeat(1001)).into(), "the length of a column name in bytes"),
    ] {
        let error = parse_manifest(&bytes, Path::new("/")).unwrap_err();
        assert_eq!(error.downcast_ref::<LimitExceeded>().unwrap().subject, subject);
    }
}

/// An algorithm that is quadratic in the column count takes minutes on this input.
#[test]
fn manifest_with_100_000_columns_is_parsed() {
    let names: String = (0..100_000).map(|index| format!(",c{index}")).collect();
    let entries = parse_text(&format!("map{names}\na.mrc{}\n", ",x".repeat(100_000)));
    assert_eq!(entries[0].extra.len(), 100_000);
}

#[test]
fn directory_scan_excludes_image_stacks_and_fifos() {
    let stack_names = ["J12_020_class_averages.mrc", "batch_0_restacked.mrc", "particle_stack_1.mrc"];
    let directory = TestDirectory::with_files(&[&stack_names[..], &["refine_50k_particles.mrc"]].concat());
    assert!(std::process::Command::new("mkfifo").arg(directory.get_path("pipe.mrc")).status().unwrap().success());
    let inputs = read_inputs(&[directory.get_path("")]).unwrap();
    assert_eq!(get_ids(&inputs.entries), ["refine_50k_particles.mrc"]);
    assert_eq!(inputs.excluded_paths, stack_names.map(|id| (id.to_owned(), ExclusionReason::NotFullMap)));
}

#[test]
fn multiline_cell_followed_by_a_number_is_one_row() {
    let entries = parse_text("id,map,note,count\nx,a.mrc,\"two\nlines\",3\n");
    assert_eq!((entries.len(), &*entries[0].extra["note"], entries[0].count), (1, "two\nlines", "3".parse().ok()));
}
