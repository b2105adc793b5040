//! Downloads from a server with injected faults.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;

use crai_batch::archive::{
    Archive, ArchiveConfig, EmdbMetadata, Location, RequestPolicy, Requirement, parse_search_reply,
};
use crai_batch::error::ErrorKind;
use crai_batch::runtime::CancellationToken;

use crate::common::shared;
use crate::fixture::*;
use crate::local::create_demo_structure;
use crate::server::Fault::{self, *};
use crate::server::Server;

fn create_archive(retries: u32, cache: Option<&TestDirectory>) -> Archive {
    let (policy, cache) = (
        RequestPolicy { max_retries: retries, ..RequestPolicy::default() },
        cache.map(|directory| directory.get_path("")),
    );
    let unused = Location::File("/nonexistent".into());
    Archive::new(ArchiveConfig {
        emdb_root: unused.clone(),
        emdb_api_root: unused,
        pdb_template: String::new(),
        cache_directory: cache,
        policy,
    })
    .unwrap()
}

fn read_url(archive: &Archive, url: &str) -> crai_batch::error::Result<Vec<u8>> {
    archive.parse_file(&url.parse()?, Requirement::Required, |bytes| Ok(bytes.to_vec()))
}

#[test]
fn served_map_with_missing_extended_header_matches_valid_map() {
    let (emdb, reference, directory) = (MockEmdb::with_maps(1..=1), TestDirectory::new(), TestDirectory::new());
    let mut bytes = encode_mrc(&create_sphere(16, 6.0, 0), 2.0);
    for (directory, extended_header_bytes) in [(&reference, 0), (&directory, 160)] {
        bytes[92] = extended_header_bytes;
        emdb.server.put_file(&get_map_path(1), compress_gzip(&bytes));
        run_and_assert_status(
            0,
            emdb.create_command(directory, &["run", "EMD-0001", "--retries=0"]).args(SINGLE_DETECTION_ARGS),
        );
    }
    assert_eq!(directory.read_table("detections").len(), 1);
    assert_eq!(directory.read_table("detections"), reference.read_table("detections"));
}

#[test]
fn transient_errors_are_retried_and_persistent_errors_are_recorded() {
    let transient_faults: [Vec<Fault>; 11] = [
        vec![RetryAfter(1)],
        vec![Status(503), Status(500)],
        vec![Reset, Reset],
        vec![Stall],
        vec![Truncate, Truncate, Truncate, Truncate, Truncate],
        vec![Truncate, Status(503)],
        vec![Truncate, IgnoreRange],
        vec![Truncate, WrongRange],
        vec![Truncate, HtmlPage],
        vec![TruncateWithoutLength],
        vec![HtmlPage, HtmlPage],
    ];
    let (emdb, reference, directory) = (MockEmdb::with_maps(1..=16), TestDirectory::new(), TestDirectory::new());
    run_and_assert_status(0, emdb.create_command(&reference, &["sweep"]).args(SINGLE_DETECTION_ARGS));
    (1..).zip(transient_faults).for_each(|(number, faults)| emdb.server.inject_faults(&get_map_path(number), faults));
    emdb.server.inject_faults(SEARCH_PATH, [HtmlPage, Truncate]);
    emdb.server.inject_faults(HOLDINGS_PATH, [TruncateWithoutLength]);
    emdb.server.inject_faults(&get_header_path(1), [HtmlPage, Status(503)]);
    let persistent_faults = [
        (12, Status(404), "404"),
        (13, Status(503), "503"),
        (14, HtmlPage, "HTML"),
        (15, Reset, "broke"),
        (16, Status(403), "403"),
    ];
    persistent_faults
        .iter()
        .for_each(|(number, fault, _)| emdb.server.inject_faults(&get_map_path(*number), vec![fault.clone(); 20]));
    emdb.take_downloads();

    run_and_assert_status(
        3,
        emdb.create_command(&directory, &["sweep", "--retries=3", "--stall-timeout=2", "--connections=16"])
            .args(SINGLE_DETECTION_ARGS),
    );
    assert_eq!(directory.read_results()["detections"], reference.read_results()["detections"][..11]);
    let downloads = emdb.take_downloads();
    for (number, _, reason) in persistent_faults {
        assert_contains(&directory.read_entries()[&format!("EMD-{number:04}")]["error"], reason);
        emdb.server.inject_faults(&get_map_path(number), []);
    }
    assert_eq!([12, 13, 16].map(|number| downloads.iter().filter(|&&n| n == number).count()), [1, 4, 1]);

    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!(emdb.take_downloads(), [12, 13, 14, 15, 16]);
    assert_eq!(directory.read_results(), reference.read_results());
}

#[test]
fn truncated_download_resumes_and_retry_after_is_honoured() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    emdb.server.inject_faults(&get_map_path(1), [RetryAfter(1), Truncate]);
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["run", "EMD-1"]));
    let requests: Vec<_> =
        emdb.server.take_requests().into_iter().filter(|request| request.path == get_map_path(1)).collect();
    assert_eq!(requests.len(), 3);
    assert!(requests[1].received_at - requests[0].received_at >= Duration::from_secs(1));
    assert_eq!(requests[2].headers["range"], format!("bytes={}-", create_small_map(1).len() / 2));
    assert!(requests[2].headers.contains_key("if-range"));
    assert!(requests[0].headers["user-agent"].starts_with("crai-batch/"));
}

#[test]
fn map_replaced_during_download_is_not_spliced() {
    let (emdb, directory, reference) = (MockEmdb::with_maps([1]), TestDirectory::new(), TestDirectory::new());
    // Uncompressed maps have no checksum, and these have equal lengths.
    emdb.server.put_file(&get_map_path(1), encode_mrc(&create_sphere(16, 6.0, 1), 2.0));
    emdb.server.inject_faults(&get_map_path(1), [Truncate, Replace(encode_mrc(&create_sphere(16, 6.0, 2), 2.0))]);
    for directory in [&directory, &reference] {
        run_and_assert_status(0, emdb.create_command(directory, &["run", "EMD-1"]).args(SINGLE_DETECTION_ARGS));
    }
    assert_eq!(directory.read_results(), reference.read_results());
}

#[test]
fn slow_download_does_not_time_out_and_connections_are_limited() {
    let (emdb, directory) = (MockEmdb::with_maps(1..=4), TestDirectory::new());
    // The first download takes longer than the stall timeout.
    for (number, delay) in [(4, 110), (3, 20), (2, 20), (1, 20)] {
        emdb.server.inject_faults(&get_map_path(number), [Throttle(Duration::from_millis(delay))]);
    }
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep", "--connections=2", "--stall-timeout=1"]));
    assert_eq!(emdb.take_downloads(), [1, 2, 3, 4]);
    assert_eq!(emdb.server.get_peak_concurrency(), 2);
}

#[test]
fn cached_map_is_reused_until_it_changes() {
    let (emdb, cache) = (MockEmdb::with_maps([1]), TestDirectory::new());
    let run = |status| {
        let directory = TestDirectory::new();
        run_and_assert_status(
            status,
            emdb.create_command(&directory, &["run", "EMD-1", "--retries=1"])
                .arg("--cache")
                .arg(cache.get_path(""))
                .args(SINGLE_DETECTION_ARGS),
        );
        directory.read_results()
    };
    emdb.server.inject_faults(&get_map_path(1), vec![TruncateWithoutLength; 2]);
    run(3);
    assert!(!cache.list_file_names("").iter().any(|name| name.ends_with(".map.gz")), "a truncated map was cached");
    let first = run(0);
    emdb.take_downloads();
    assert_eq!((run(0), emdb.take_downloads()), (first.clone(), vec![]));

    emdb.server.put_file(&get_map_path(1), create_small_map(99));
    let second = run(0);
    assert_ne!(second["detections"], first["detections"]);
    [get_map_path(1), get_header_path(1)].iter().for_each(|path| emdb.server.remove_file(path));
    assert_contains(&run(3)["entries"][0]["error"], "404");
}

#[test]
fn url_is_fetched_once_and_its_secrets_are_not_stored() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    let url = emdb.server.url.replace("//", "//me:hunter2@");
    let [valid_url, missing_url] = [1, 2].map(|number| format!("{url}{}", get_map_path(number)));
    let valid_url = format!("{valid_url}?key=hunter2#access_token=hunter2");
    let (ftp_url, malformed_url) = (url.replace("http", "ftp"), url.replace("hunter2", "hunter2/hunter2"));
    let rows = format!("{valid_url},see {url}/?jwt=hunter2\n{missing_url},\n{ftp_url}/a.map,\n{malformed_url}/b.map,");
    directory.write_file("list.csv", format!("map,note\n{rows}"));
    let output =
        run_and_assert_status(3, emdb.create_command(&directory, &["run", "list.csv"]).args(SINGLE_DETECTION_ARGS));
    assert_eq!(directory.read_entries().values().filter(|entry| entry["status"] == "failed").count(), 3);
    let files = directory.list_file_names("results/structures").into_iter();
    let files: Vec<_> =
        files.map(|name| (fs::read_to_string(directory.get_path("results/structures").join(&name)), name)).collect();
    assert!(!format!("{output} {:?} {files:?}", directory.read_results()).contains("hunter2"));
    emdb.take_downloads();
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["run", &valid_url]));
    assert_eq!(emdb.take_downloads(), [0; 0]);
}

#[test]
fn missing_metadata_and_models_are_fetched_by_later_sweep() {
    let (mut emdb, directory) = (MockEmdb::with_maps([1, 2]), TestDirectory::new());
    emdb.set_record(2, EmdbRecord { model: "pdb_1000axyz", ..RELEASED });
    emdb.server.remove_file(&get_header_path(1));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    let entries = directory.read_entries();
    assert_contains(&entries["EMD-0001"]["warning"], "no metadata");
    assert_eq!(entries["EMD-0001"]["title"], "A map", "the listing provides the title");
    assert_eq!(entries["EMD-0002"]["structure_status"], "failed");
    emdb.take_downloads();
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!(emdb.take_downloads(), [0; 0]);

    emdb.publish_records();
    emdb.server.put_file("/pdb/pdb_1000axyz.cif", compress_gzip(&create_demo_structure()));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    assert_eq!(emdb.take_downloads(), [2]);
    assert!(!directory.read_entries()["EMD-0001"].contains_key("warning"));
    assert_eq!(directory.read_entries()["EMD-0002"]["pdb_id"], "pdb_1000axyz");
    assert_eq!(directory.read_table("truth").len(), 2);
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn recorded_replies_are_parsed() {
    let sample = |name: &str| fs::read(shared("service-samples").join(name)).unwrap();
    let (emdb, directory) = (MockEmdb::with_maps([1, 8216, 25107]), TestDirectory::new());
    emdb.server.put_file(&get_header_path(1), sample("emd-0001.xml"));
    emdb.server.put_file(&get_header_path(8216), sample("emd-8216.xml"));
    emdb.server.put_file(&get_map_path(8216), sample("emd_8216.map.gz"));
    emdb.server.remove_file(&get_header_path(25107));
    emdb.server.put_file("/api/entry/EMD-25107", sample("emdb_api_entry_EMD-25107.json"));
    emdb.server.inject_faults("/api/entry/EMD-25107", [Status(429), Truncate]);
    emdb.server.inject_faults(&get_map_path(8216), [Status(503), HtmlPage, Reset]);
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep"]));
    let entries = directory.read_entries();
    let cells = |id: &str| ["method", "resolution", "contour_level", "released"].map(|column| &*entries[id][column]);
    assert_eq!(cells("EMD-25107"), ["singleParticle", "3.97", "0.02", "2022-10-12"]);
    assert_eq!(cells("EMD-0001")[..2], ["singleParticle", "3.4"]);
    assert_eq!((&*entries["EMD-0001"]["pdb_id"], &*entries["EMD-25107"]["pdb_id"]), ("6gh5", "7sgd"));
    assert_eq!(entries["EMD-8216"]["cause"], "skewed cell");
    let header = EmdbMetadata::from_xml(&String::from_utf8(sample("emd-8216.xml")).unwrap()).unwrap();
    assert_eq!((header.contour_level, header.updated), (Some(0.2), "2019-12-18".parse().ok()));

    let search_metadata =
        &parse_search_reply(&sample("emdb_search_39_fields.csv")).unwrap()[&"EMD-19638".parse().unwrap()];
    assert_eq!((search_metadata.resolution, search_metadata.released), (Some(1.96), "2024-06-12".parse().ok()));
    emdb.server.put_file(SEARCH_PATH, sample("emdb_search_6_fields.csv"));
    assert_contains(
        &run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep", "--dry-run"])),
        "EMDB lists 537 entries",
    );
}

#[test]
fn server_without_validators_gets_no_resumption_and_no_reuse() {
    let (emdb, directory, cache) = (MockEmdb::with_maps([1]), TestDirectory::new(), TestDirectory::new());
    let create_map = |seed| encode_mrc(&create_sphere(16, 6.0, seed), 2.0);
    let get_detections = |directory: &TestDirectory| {
        run_and_assert_status(
            0,
            emdb.create_command(directory, &["run", "EMD-1"])
                .arg("--cache")
                .arg(cache.get_path(""))
                .args(SINGLE_DETECTION_ARGS),
        );
        directory.read_results().remove("detections").unwrap()
    };
    emdb.server.omit_etags();
    emdb.server.put_file(&get_map_path(1), create_map(1));
    let first_detections = get_detections(&directory);

    emdb.server.inject_faults(&get_map_path(1), [Truncate, Replace(create_map(2))]);
    let second_detections = get_detections(&directory);
    assert!(emdb.server.take_requests().iter().all(|request| !request.headers.contains_key("range")));
    assert_ne!(second_detections, first_detections);
    assert_eq!(second_detections, get_detections(&TestDirectory::new()));
}

#[test]
fn corrupt_cached_copy_is_evicted_and_downloaded_again() {
    let (server, cache) = (Server::start(), TestDirectory::new());
    let (archive, url) = (create_archive(0, Some(&cache)), format!("{}/a.map", server.url));
    let count_downloads = || server.take_requests().iter().filter(|request| request.method == "GET").count();
    server.put_file("/a.map", "content");
    read_url(&archive, &url).unwrap();
    let copy_name = cache.list_file_names("").into_iter().find(|name| name.ends_with("a.map")).unwrap();
    cache.write_file(&copy_name, "c0ntent");
    for expected_download_count in [2, 0] {
        assert_eq!(read_url(&archive, &url).unwrap(), b"content");
        assert_eq!(count_downloads(), expected_download_count);
    }

    // Release 0.2.0 stored no checksum, so only the consumer can detect corruption.
    fs::remove_file(cache.get_path(&format!("{copy_name}.checksum"))).unwrap();
    fs::write(cache.get_path(&copy_name), [0xff]).unwrap();
    let parse_text = |bytes: &[u8]| Ok(std::io::read_to_string(bytes)?);
    assert_eq!(archive.parse_file(&url.parse().unwrap(), Requirement::Required, parse_text).unwrap(), "content");
}

#[test]
fn cached_copy_is_used_during_outage_but_not_after_404() {
    let (server, cache) = (Server::start(), TestDirectory::new());
    let (archive, url) = (create_archive(0, Some(&cache)), format!("{}/a.map", server.url));
    server.put_file("/a.map", "content");
    read_url(&archive, &url).unwrap();
    server.remove_file("/a.map");
    assert_eq!(read_url(&archive, &url).unwrap_err().kind(), ErrorKind::NotFound);
    server.fail_all_requests(503);
    assert_eq!(read_url(&archive, &url).unwrap(), b"content");
}

#[test]
fn removed_entry_becomes_obsolete_despite_cache() {
    let (mut emdb, directory) = (MockEmdb::with_maps([1, 2]), TestDirectory::new());
    run_and_assert_status(0, emdb.create_command(&directory, &["sweep", "--cache=cache"]).args(SINGLE_DETECTION_ARGS));
    emdb.records.remove(&2);
    emdb.publish_records();
    [get_map_path(2), get_header_path(2)].iter().for_each(|path| emdb.server.remove_file(path));
    run_and_assert_status(0, &mut emdb.create_command(&directory, &["sweep", "--cache=cache"]));
    assert_eq!(directory.read_entries()["EMD-0002"]["status"], "obsolete");
}

#[test]
fn missing_map_of_obsolete_entry_is_reported_as_obsolete() {
    let (mut emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    emdb.set_record(1, EmdbRecord { status: "OBS", ..RELEASED });
    emdb.server.remove_file(&get_map_path(1));
    assert_contains(
        &run_and_assert_status(3, &mut emdb.create_command(&directory, &["run", "EMD-1"])),
        "EMD-0001 is obsolete",
    );
}

#[test]
fn error_kind_distinguishes_entry_from_environment() {
    let (server, cache) = (Server::start(), TestDirectory::new());
    let (archive, url) = (create_archive(0, Some(&cache)), format!("{}/a.map", server.url));
    let get_error_kind = |url: &str| read_url(&archive, url).unwrap_err().kind();
    server.put_file("/a.map", "content");
    let host_faults = [Status(403), Status(503), HtmlPage, Reset].map(|fault| (fault, ErrorKind::HostUnavailable));
    let entry_faults = [(Status(404), ErrorKind::NotFound), (Status(400), ErrorKind::Fetch)];
    for (fault, expected) in host_faults.into_iter().chain(entry_faults) {
        server.inject_faults("/a.map", vec![fault.clone(); 10]);
        assert_eq!(get_error_kind(&url), expected, "{fault:?}");
    }
    assert_eq!(get_error_kind(cache.get_path("absent").to_str().unwrap()), ErrorKind::NotFound);
    assert_eq!(get_error_kind(cache.get_path("partial").to_str().unwrap()), ErrorKind::Fetch);
    server.inject_faults("/a.map", []);
    fs::remove_dir(cache.get_path("partial")).unwrap();
    assert_eq!(get_error_kind(&url), ErrorKind::Cache);
}

#[test]
fn cancellation_interrupts_stalled_download_and_retry_delay() {
    for fault in [Stall, RetryAfter(3600)] {
        let (server, cancellation) = (Server::start(), CancellationToken::new());
        let archive = create_archive(6, None).with_cancellation(cancellation.clone());
        server.put_file("/a.map", "content");
        server.inject_faults("/a.map", [fault]);
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| read_url(&archive, &format!("{}/a.map", server.url)));
            wait_until("the request", || !server.take_requests().is_empty());
            cancellation.cancel();
            assert_eq!(reader.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
        });
    }
}

#[test]
fn plain_http_works_without_root_certificates() {
    let (emdb, directory) = (MockEmdb::with_maps([1]), TestDirectory::new());
    directory.write_file("certificates/empty.pem", "");
    let mut command = emdb.create_command(&directory, &["run", "EMD-1"]);
    run_and_assert_status(
        0,
        command.env("SSL_CERT_FILE", "certificates/empty.pem").env("SSL_CERT_DIR", "certificates"),
    );
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn unknown_certificate_authority_fails_without_retries_until_trusted() {
    let directory = TestDirectory::new();
    let create_openssl_command = |arguments: &str| {
        let mut command = Command::new("openssl");
        command.current_dir(directory.get_path("")).args(arguments.split(' '));
        command
    };
    for (name, options) in [
        ("other", ""),
        ("ca", ""),
        ("host", " -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"),
    ] {
        let key_options = format!("-newkey ed25519 -nodes -keyout {name}.key");
        run_and_assert_status(
            0,
            &mut create_openssl_command(&format!("req -x509 {key_options} -out {name}.pem -subj /CN={name}{options}")),
        );
    }
    directory.write_file("a.map.gz", create_small_map(1));
    directory.write_file("certificates/empty.pem", "");
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut command = create_openssl_command(&format!("s_server -WWW -cert host.pem -key host.key -accept {address}"));
    let mut server = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut server_output = BufReader::new(server.stdout.take().unwrap()).lines();
    assert!(server_output.any(|line| line.unwrap().starts_with("ACCEPT")));

    let [no_roots, untrusted, trusted] = ["certificates/empty.pem", "other.pem", "ca.pem"].map(|certificates| {
        let mut command = directory.create_command(&["run", &format!("https://{address}/a.map.gz")]);
        let output = command.env("SSL_CERT_FILE", certificates).env("SSL_CERT_DIR", "certificates").output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
    });
    server.kill().unwrap();
    server.wait().unwrap();
    assert_contains(&no_roots.1, "this system has no root certificates");
    assert_contains(&untrusted.1, "UnknownIssuer; to trust its certificate authority, set SSL_CERT_FILE");
    assert!(!untrusted.0 && !untrusted.1.contains(" times"), "{}", untrusted.1);
    assert!(trusted.0, "{}", trusted.1);
}
