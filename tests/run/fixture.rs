//! Small maps, a mock EMDB that serves them, and the tables as a plain `SELECT *` returns them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crai_batch::geometry::{Point, Volume};
use crai_batch::map::{Placement, write_mrc};
use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::server::{Request, Server};

/// Arguments that force one detection in every map, at little cost.
pub const SINGLE_DETECTION_ARGS: [&str; 3] = ["--count", "1", "--no-fit"];
pub const HOLDINGS_PATH: &str = "/emdb/status/latest/emdb_released_holdings.json";
pub const SEARCH_PATH: &str = "/api/search/current_status:\"REL\" AND database:EMDB";

pub fn encode_mrc(volume: &Volume, voxel_size: f64) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_mrc(&mut bytes, volume, &Placement::from_cubic_voxels(Point::origin(), voxel_size)).unwrap();
    bytes
}

pub fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Returns a sphere of random density in noise.
pub fn create_sphere(edge_length: usize, radius: f32, seed: u64) -> Volume {
    let mut rng = StdRng::seed_from_u64(seed);
    Volume::from_fn([edge_length; 3], |index| {
        let squared_distance: f32 = index.iter().map(|&i| (i as f32 - edge_length as f32 / 2.0).powi(2)).sum();
        rng.random_range(-0.05..0.05) + if squared_distance < radius * radius { rng.random() } else { 0.0 }
    })
}

/// Returns a gzipped map whose density depends on `seed`.
pub fn create_small_map(seed: u64) -> Vec<u8> {
    compress_gzip(&encode_mrc(&create_sphere(16, 6.0, seed), 2.0))
}

pub fn get_demo_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests").join(name)
}

/// A temporary working directory. Commands write to its subdirectory `results`.
pub struct TestDirectory(tempfile::TempDir);

pub type Row = BTreeMap<String, String>;

impl TestDirectory {
    pub fn new() -> TestDirectory {
        TestDirectory(tempfile::tempdir().unwrap())
    }

    pub fn get_path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    pub fn write_file(&self, relative: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.get_path(relative).parent().unwrap()).unwrap();
        fs::write(self.get_path(relative), bytes).unwrap();
    }

    /// Returns the sorted file names in a directory, without the directory of ownership records.
    pub fn list_file_names(&self, relative: &str) -> Vec<String> {
        let items = fs::read_dir(self.get_path(relative)).into_iter().flatten();
        let mut names: Vec<_> = items.map(|item| item.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| name != ".crai-batch");
        names.sort();
        names
    }

    pub fn create_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_crai-batch"));
        command.current_dir(self.0.path()).env("NO_PROXY", "127.0.0.1").args(arguments);
        command
    }

    /// Returns every row of every part of a table. Null cells are omitted.
    pub fn read_table(&self, name: &str) -> Vec<Row> {
        let parts =
            self.list_file_names(&format!("results/{name}")).into_iter().filter(|part| part.ends_with(".parquet"));
        let parts = parts.map(|part| File::open(self.get_path(&format!("results/{name}/{part}"))).unwrap());
        let format_cell = |(column, field): (String, Field)| match field {
            Field::Null => None,
            Field::Str(text) => Some((column, text)),
            other => Some((column, other.to_string())),
        };
        let rows = parts.flat_map(|part| SerializedFileReader::new(part).unwrap());
        rows.map(|row| row.unwrap().into_columns().into_iter().filter_map(format_cell).collect()).collect()
    }

    /// Returns the rows of `entries` by id, and asserts that the ids are unique.
    pub fn read_entries(&self) -> BTreeMap<String, Row> {
        let rows = self.read_table("entries");
        let entries: BTreeMap<_, _> = rows.iter().map(|row| (row["id"].clone(), row.clone())).collect();
        assert_eq!(entries.len(), rows.len(), "duplicate id in entries");
        entries
    }

    /// Returns all tables, sorted, without timestamps and durations.
    pub fn read_results(&self) -> BTreeMap<&'static str, Vec<Row>> {
        let read_table = |name| {
            let mut rows = self.read_table(name);
            let is_volatile =
                |column: &str| column.ends_with("_seconds") || ["finished_at", "revision", "run_id"].contains(&column);
            rows.iter_mut().for_each(|row| row.retain(|column, _| !is_volatile(column)));
            rows.sort();
            (name, rows)
        };
        ["entries", "detections", "candidates", "truth", "pictures", "matches", "metrics"].map(read_table).into()
    }

    /// Returns the number of stored entries. It is safe to call while a command runs.
    pub fn count_stored_entries(&self) -> usize {
        let store = crai_batch::store::ResultStore::open_existing(&self.get_path("results"));
        store.map_or(0, |store| store.read_snapshot(|tables| tables.read_entries()).unwrap().len())
    }
}

pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(180), "timed out waiting for {description}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs a command, checks its exit status, and returns its stderr and then its stdout.
#[track_caller]
pub fn run_and_assert_status(status: i32, command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    assert_eq!(output.status.code(), Some(status), "{text}");
    text
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in {text:?}");
}

#[derive(Clone)]
pub struct EmdbRecord {
    pub status: &'static str,
    pub method: &'static str,
    pub resolution: f64,
    pub title: &'static str,
    /// The fitted models, separated by commas.
    pub model: &'static str,
    pub updated: &'static str,
}

pub const RELEASED: EmdbRecord = EmdbRecord {
    status: "REL",
    method: "singleParticle",
    resolution: 3.5,
    title: "A map",
    model: "",
    updated: "2020-01-01",
};

impl EmdbRecord {
    pub fn format_header(&self) -> String {
        let EmdbRecord { status, method, resolution, title, model, updated } = self;
        let model = model.replace(',', "</pdb_id><pdb_id>");
        format!(
            "<?xml version='1.0'?><emd><admin><current_status><code>{status}</code></current_status>\
             <key_dates><map_release>2020-01-01</map_release><update>{updated}</update></key_dates>\
             <title>{title}</title></admin>\
             <crossreferences><pdb_list><pdb_reference><pdb_id>{model}</pdb_id></pdb_reference></pdb_list>\
             </crossreferences><structure_determination_list><structure_determination><method>{method}</method>\
             <singleparticle_processing><final_reconstruction><resolution>{resolution}</resolution>\
             </final_reconstruction></singleparticle_processing></structure_determination>\
             </structure_determination_list></emd>"
        )
    }
}

pub fn get_map_path(number: u32) -> String {
    format!("/emdb/structures/EMD-{number:04}/map/emd_{number:04}.map.gz")
}

pub fn get_header_path(number: u32) -> String {
    format!("/emdb/structures/EMD-{number:04}/header/emd-{number:04}.xml")
}

pub struct MockEmdb {
    pub server: Server,
    pub records: BTreeMap<u32, EmdbRecord>,
}

impl MockEmdb {
    /// Starts a mock with a small map for each of `numbers`.
    pub fn with_maps(numbers: impl IntoIterator<Item = u32>) -> MockEmdb {
        let mut emdb = MockEmdb { server: Server::start(), records: BTreeMap::new() };
        for number in numbers {
            emdb.server.put_file(&get_map_path(number), create_small_map(number.into()));
            emdb.records.insert(number, RELEASED);
        }
        emdb.publish_records();
        emdb
    }

    pub fn set_record(&mut self, number: u32, record: EmdbRecord) {
        self.records.insert(number, record);
        self.publish_records();
    }

    /// Serves the records as headers, holdings and a search reply.
    pub fn publish_records(&self) {
        let mut search = "emdb_id,title,current_status,structure_determination_method,resolution,fitted_pdbs,\
                          map_release_date,update_date\n"
            .to_owned();
        let mut holdings = Vec::new();
        for (&number, record) in &self.records {
            self.server.put_file(&get_header_path(number), record.format_header());
            if let EmdbRecord { status: "REL", method, resolution, title, model, updated } = record {
                let dates = format!("2020-01-01T00:00:00Z,{updated}T00:00:00Z");
                search += &format!("EMD-{number:04},{title},REL,{method},{resolution},\"{model}\",{dates}\n");
                holdings.push(format!("\"EMD-{number:04}\": {{}}"));
            }
        }
        self.server.put_file(SEARCH_PATH, search);
        self.server.put_file(HOLDINGS_PATH, format!("{{{}}}", holdings.join(",")));
    }

    /// Returns the arguments that point every URL at the mock.
    pub fn get_url_arguments(&self) -> [String; 3] {
        let url = &self.server.url;
        [
            format!("--emdb-url={url}/emdb"),
            format!("--emdb-api-url={url}/api"),
            format!("--pdb-url={url}/pdb/{{id}}.cif"),
        ]
    }

    pub fn create_command(&self, directory: &TestDirectory, arguments: &[&str]) -> Command {
        let mut command = directory.create_command(arguments);
        command.args(self.get_url_arguments());
        command
    }

    /// Returns the numbers of the maps that were downloaded since the last call, sorted, with duplicates.
    pub fn take_downloads(&self) -> Vec<u32> {
        let parse_number = |request: Request| {
            let number = request.path.strip_suffix(".map.gz")?.rsplit('_').next()?.parse().ok();
            number.filter(|_| request.method == "GET" && !request.is_probe())
        };
        let mut numbers: Vec<u32> = self.server.take_requests().into_iter().filter_map(parse_number).collect();
        numbers.sort();
        numbers
    }
}
