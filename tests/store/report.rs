//! The report, in headless Chromium.

use std::fs;
use std::path::Path;
use std::process::Command;

use crai_batch::geometry::Kind;
use crai_batch::schema::rows::{ContactRow, Verdict};
use crai_batch::store::{ConflictPolicy, EntryRecord, EntryRow, EntryStatus, PictureRow, ResultStore, RunConfig};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::antigen_sample::{EPITOPE_SIZE, Protein};
use crate::common::crai_batch;
use crate::sample::{self, HTML_INJECTION_TEXT};

/// Runs `report` and returns its standard error.
fn run_report(root: &Path, options: &[&str]) -> String {
    let output = crai_batch().arg("report").arg(root).args(options).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    stderr
}

/// Opens a directory's report, and returns the value of a JavaScript expression that may use `browser.js`.
pub fn evaluate_in_browser(root: &Path, expression: &str) -> Value {
    evaluate_page(&root.join("report.html"), "", expression)
}

/// Opens the page at `path` with the URL `fragment` in a window that is 800 pixels wide, and evaluates `expression`.
pub fn evaluate_page(path: &Path, fragment: &str, expression: &str) -> Value {
    let scratch = tempfile::tempdir().unwrap();
    let page = scratch.path().join("page.html");
    let driver =
        format!("<body><script>{{{}const runSteps = () => ({expression});}}</script>", include_str!("browser.js"));
    fs::write(&page, fs::read_to_string(path).unwrap().replacen("<body>", &driver, 1)).unwrap();
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --window-size=800,600 --dump-dom";
    let output = Command::new("chromium")
        .args(flags.split_whitespace())
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", scratch.path().join("profile").display()))
        .arg(format!("file://{}{fragment}", page.display()))
        .output()
        .expect("chromium is on PATH");
    let dom = String::from_utf8(output.stdout).unwrap();
    let encoded = dom.split('@').nth(1).unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    let decoded: Vec<u8> = percent_encoding::percent_decode_str(encoded).collect();
    let mut result: Value = serde_json::from_slice(&decoded).unwrap();
    assert_eq!(result["errors"], json!([]));
    result["value"].take()
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn page_shows_sorts_filters_and_escapes_results() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().join("<b>lab");
    sample::write_results(&root);
    run_report(&root, &[]);
    let actual = evaluate_in_browser(
        &root,
        r##"{
        totals: getTexts(".total"),
        best: getIds().slice(0, 3),
        pictures: selectAll("#entries img").map((image) => image.naturalWidth),
        surplus: getTexts("#surplus tbody tr"),
        benchmark: getTexts("#benchmark tbody tr").slice(0, 3),
        plots: selectAll("#benchmark svg").filter((plot) => plot.querySelector("circle")).map((plot) => plot.ariaLabel),
        failures: getTexts("#failures .bars"),
        time: getTexts("#time .number"),
        byId: (click("#entries th button", "Entry"), getIds().slice(0, 5)),
        worstFirst: (click("#entries th button", "Resolution"), click("#entries th button", "Resolution"), getIds()[0]),
        searched: enterValue("[type=search]", "SPIKE 1abc"),
        opened: (click("#entries .entry", "EMD-9999"), getTexts("#entries figcaption")),
        cause: (click("#failures button", "truncated"), getIds().sort()),
        nanobodies: (click(".total", "VHHs"), enterValue("[type=number]", "3")),
        hostile: (click(".total", "entries"), click("#entries .entry", "coarse"), getTexts("#entries dd").filter((text) => text.includes("hacked"))),
        title: document.title,
        requests: performance.getEntriesByType("resource").length,
    }"##,
    );
    let expected = json!({
        "totals": ["9 entries", "3 with antibodies", "1 Fvs (Fabs) found", "3 VHHs (nanobodies) found", "1 with no antibody", "1 skipped",
            "3 failed", "1 obsolete"],
        "best": ["EMD-9999", "EMD-10000", "coarse.mrc"],
        "pictures": [96, 96, 96, 96],
        "surplus": ["EMD-9999 Spike at 3 Å 3.00 1 1 1 1 0.990"],
        "benchmark": ["Fv (Fab)", "Accepted detections 2 50.0 66.7 100.0 50.0 0.50 1.25 1.0 2.0"],
        "plots": ["F1 by resolution", "Recall by predictions kept", "Error of the centre", "Error of the direction",
            "Error of the twist"],
        "failures": ["truncated 2 not found 1", "tomogram 1"],
        "time": ["16.0 s · 4.0 s per map", "8.0 s · 2.0 s per map", "4.0 s · 1.0 s per map", "2.0 s · 500 ms per map"],
        "byId": ["coarse.mrc", "cut 1", "cut 2", "EMD-9999", "EMD-10000"],
        "worstFirst": "coarse.mrc",
        "searched": ["EMD-9999"],
        "opened": ["1. Fvhit score 0.990 at 10.0, 20.0, 30.0 Å", "2. VHHunmodelled score 0.800 at 20.0, 20.0, 30.0 Å"],
        "cause": ["cut 1", "cut 2"],
        "nanobodies": ["EMD-9999", "EMD-10000"],
        "hostile": [HTML_INJECTION_TEXT, HTML_INJECTION_TEXT],
        "title": "<b>lab · crai-batch",
        "requests": 0,
    });
    assert_eq!(actual, expected);
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn page_paginates_and_prefers_best_pictures() {
    let directory = tempfile::tempdir().unwrap();
    let record = sample::create_screened_record("", 3.0, &[(Kind::Fv, 0.9), (Kind::Fv, 0.8)]);
    let max_picture_bytes = 300 * 4 * record.pictures[0].png.len().div_ceil(3);
    let mut records = vec![record; 300];
    records.iter_mut().enumerate().for_each(|(index, record)| record.entry.id = format!("map {index:03}"));
    sample::open_store(directory.path()).1.commit_records(records).unwrap();
    assert!(
        run_report(directory.path(), &["--pictures", &max_picture_bytes.to_string()])
            .contains("300 pictures did not fit")
    );
    let actual = evaluate_in_browser(
        directory.path(),
        r##"[
        getIds().length,
        (click("#entries button", "Next"), getIds()[0]),
        (enterValue("[type=search]", "299"), click("#entries .entry", "299"), selectAll("#entries figure").map((f) => f.querySelector("img")?.src.length > 99)),
        getTexts(".notice")[0].includes(": 300."),
    ]"##,
    );
    assert_eq!(actual, json!([20, "map 020", [true, false], true]));
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn empty_directory_has_page() {
    let directory = tempfile::tempdir().unwrap();
    sample::open_store(directory.path());
    run_report(directory.path(), &[]);
    assert_eq!(
        evaluate_in_browser(directory.path(), r#"getTexts("h2")"#),
        json!(["Entries", "Failures by cause", "Time by stage"])
    );
}

#[test]
fn directory_without_results_is_refused_and_unchanged() {
    let directory = tempfile::tempdir().unwrap();
    let output = crai_batch().arg("report").arg(directory.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("holds no results"));
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn page_is_written_to_output_path_with_default_permissions() {
    let directory = tempfile::tempdir().unwrap();
    let (root, page) = (directory.path().join("results"), directory.path().join("www/index.html"));
    sample::write_results(&root);
    assert!(run_report(&root, &["-o", page.to_str().unwrap()]).contains("(9 entries)"));
    let get_permissions = |path: &Path| fs::metadata(path).unwrap().permissions();
    assert_eq!(get_permissions(&page), get_permissions(&root.join("settings.json")));
    assert!(!fs::read_to_string(page).unwrap().contains("<img src=x"));
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn forced_detection_is_marked_and_not_counted_as_found() {
    let directory = tempfile::tempdir().unwrap();
    let mut record = sample::create_screened_record("apo", 3.0, &[(Kind::Vhh, 0.6)]);
    (record.candidates[0].detection.forced, record.entry.n_vhh, record.entry.n_forced) = (Some(true), Some(0), Some(1));
    sample::open_store(directory.path()).1.commit_records(vec![record]).unwrap();
    run_report(directory.path(), &[]);
    let steps =
        r##"[getTexts(".total").slice(1, 6), (click("#entries .entry", "apo"), getTexts("#entries .tag.warn"))]"##;
    let totals = [
        "0 with antibodies",
        "0 Fvs (Fabs) found",
        "0 VHHs (nanobodies) found",
        "1 with no antibody",
        "1 forced, not counted as found",
    ];
    assert_eq!(evaluate_in_browser(directory.path(), steps), json!([totals, ["forced", "forced"]]));
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn page_shows_misses_near_misses_and_uncertain_entries() {
    let directory = tempfile::tempdir().unwrap();
    // The first entry has one miss and one false detection, so its counts agree with its structure.
    let mut mixed = sample::add_truth(
        sample::create_screened_record("mixed", 3.0, &[(Kind::Fv, 0.4), (Kind::Fv, 0.9)]),
        "1abc",
        &[Kind::Fv],
    );
    (mixed.candidates[0].near_miss, mixed.candidates[0].rejection) = (Some(true), Some("low score".into()));
    mixed.candidates[1].detection.pose.translation.x = 90.0;
    let mut blurred = sample::create_screened_record("blurred", 15.0, &[]);
    (blurred.entry.verdict, blurred.entry.verdict_reason) = (Some(Verdict::Uncertain), Some("low resolution".into()));
    sample::open_store(directory.path()).1.commit_records(vec![mixed, blurred]).unwrap();
    fs::create_dir(directory.path().join("structures")).unwrap();
    fs::write(directory.path().join("structures/mixed.cxc"), "").unwrap();
    run_report(directory.path(), &[]);
    let steps = r##"{
        subsets: ["missed", "surplus", "nearMiss", "hit", "uncertain", "none"].map((name) => enterValue("#entries select", name).join()),
        miss: (enterValue("#entries select", "all"), click("#entries .entry", "mixed"), getTexts(".miss")),
        nearMiss: getTexts("#entries figcaption")[1],
        script: getTexts("#entries dd").includes("structures/mixed.cxc"),
        reason: getTexts("#entries td.title .muted"),
    }"##;
    let expected = json!({
        "subsets": ["mixed", "mixed", "mixed", "", "blurred", ""],
        "miss": ["missed Fv in chains H and L of 1abc, at 10.0, 20.5, 30.0 Å. Nearest candidate: Fv, 0.5 Å away, score 0.400 (low score)."],
        "nearMiss": "1. Fvnear miss score 0.400 at 10.0, 20.0, 30.0 Å; not accepted: low score",
        "script": true,
        "reason": ["low resolution"],
    });
    assert_eq!(evaluate_in_browser(directory.path(), steps), expected);
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn page_supports_links_export_search_and_keyboard() {
    let directory = tempfile::tempdir().unwrap();
    let create_record = |index| {
        let mut record = sample::add_truth(
            sample::create_screened_record(&format!("EMD-{index}"), 3.0, &[(Kind::Fv, 0.9)]),
            "1abc",
            &[],
        );
        record.entry.metadata.title = Some("=A long title ".repeat(40));
        record.entry.metadata.released = chrono::NaiveDate::from_ymd_opt(2024, 6, 12);
        record
    };
    let mut records: Vec<_> = (10001..=10045).map(create_record).collect();
    let failure = &mut records[44].entry;
    (failure.status, failure.cause, failure.error) =
        (EntryStatus::Failed, Some("cannot fetch".into()), Some("403".into()));
    sample::open_store(directory.path()).1.commit_records(records).unwrap();
    run_report(directory.path(), &[]);
    let steps = r##"{
        linked: [getIds()[0], getTexts("#entries [aria-expanded=true] .id")],
        fits: selectAll("#entries .scroll").map((node) => node.scrollWidth <= node.clientWidth && innerWidth <= 800),
        next: (click("#entries button", "Previous"), scrollTo(0, 9999), click("#entries button", "Next"), describeFocus()),
        space: (pressKey(" "), [location.hash, describeFocus()]),
        sorted: (enterValue("[type=search]", "1002"), click("#entries th button", "Entry"), getTexts("#entries [aria-expanded=true] .id")),
        back: (history.replaceState(null, "", "#entry=EMD-10007"), dispatchEvent(new Event("hashchange")), getTexts("#entries [aria-expanded=true] .id")),
        filtered: (click(".total", "failed"), [location.hash, describeFocus()]),
        reason: selectAll("#entries td.title .muted").map((node) => [node.textContent, node.offsetHeight > 0]),
        searched: (click(".total", "entries"), ["cannot fetch", "failed"].map((text) => enterValue("[type=search]", text).join())),
        exported: (enterValue("[type=search]", "ok"), click("#entries button", "Export CSV"), downloads[0].trim().split("\n"))
            .map((line) => line.slice(0, 20)).filter((_, index) => index < 2 || index > 43),
    }"##;
    let expected = json!({
        "linked": ["EMD-10021", ["EMD-10022"]],
        "fits": [true],
        "next": "EMD-10021 visible",
        "space": ["#sort=id&direction=1&page=1&open=EMD-10022&open=EMD-10021", "EMD-10021 visible"],
        "sorted": ["EMD-10022", "EMD-10021"],
        "back": ["EMD-10007"],
        "filtered": ["#subset=failed", "EMD-10045 visible"],
        "reason": [["403", true]],
        "searched": ["EMD-10045", "EMD-10045"],
        "exported": ["id,status,verdict,ti", "EMD-10001,ok,,'=A lo", "EMD-10044,ok,,'=A lo"],
    });
    let fragment = "#sort=id&direction=1&page=1&open=EMD-10022";
    assert_eq!(evaluate_page(&directory.path().join("report.html"), fragment, steps), expected);
}

#[test]
#[cfg_attr(not(all(oracles, shared)), ignore = "needs CRAI_ORACLES and CRAI_SHARED")]
fn paper_figures_appear_only_for_its_test_set_and_protocol() {
    let mut reader =
        csv::Reader::from_path(crate::common::shared("published-crai/splits/vhh_sorted_filtered_test.csv")).unwrap();
    let pdb_ids: std::collections::BTreeSet<String> = reader.records().map(|row| row.unwrap()[1].to_owned()).collect();
    for (skipped_count, is_cropped, expected_row_count) in [(0, true, 3), (1, true, 0), (0, false, 0)] {
        let directory = tempfile::tempdir().unwrap();
        let create_record = |pdb_id: &String| {
            let mut record = sample::add_truth(
                sample::create_screened_record(pdb_id, 3.0, &[(Kind::Vhh, 0.9)]),
                pdb_id,
                &[Kind::Vhh],
            );
            (record.truth[0].listed, record.entry.emdb_id) = (true, Some("EMD-1".into()));
            record
        };
        let config = RunConfig::new("sample", "0123", &json!({"crop_to_structure": is_cropped})).unwrap();
        let writer =
            ResultStore::open(directory.path()).unwrap().create_writer::<Value>(&config, &[], ConflictPolicy::Refuse);
        writer.unwrap().commit_records(pdb_ids.iter().skip(skipped_count).map(create_record).collect()).unwrap();
        run_report(directory.path(), &[]);
        let steps = r##"[selectAll(".paper").length, selectAll(".reference").length > 0,
            (enterValue("#benchmark select", "all"), selectAll(".paper, .reference").length)]"##;
        assert_eq!(
            evaluate_in_browser(directory.path(), steps),
            json!([expected_row_count, expected_row_count > 0, 0])
        );
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn thumbnail_shows_unmodelled_antibody_even_if_only_one_picture_fits() {
    let directory = tempfile::tempdir().unwrap();
    let candidates = [(Kind::Fv, 0.99), (Kind::Fv, 0.9), (Kind::Vhh, 0.8)];
    let mut record = sample::add_truth(sample::create_screened_record("extra", 3.0, &candidates), "1abc", &[Kind::Fv]);
    // The detections are a hit, a false one on the model, and one outside the model.
    for (candidate, overlap) in record.candidates.iter_mut().zip([1.0, 1.0, 0.0]) {
        (candidate.detection.model_overlap, candidate.detection.model_distance) = (Some(overlap), Some(2.0));
    }
    record.pictures[2] = PictureRow::new(3, 40, &[0; 800]).unwrap();
    let one_picture_bytes = (4 * record.pictures[0].png.len().div_ceil(3)).to_string();
    sample::open_store(directory.path()).1.commit_records(vec![record]).unwrap();
    let steps = r##"[
        selectAll(".entry img").map((image) => `${image.alt.split(",")[0]} ${image.naturalWidth}`),
        (click("#entries .entry", "extra"), getTexts("#entries figcaption .tag")),
    ]"##;
    let expected = json!([["Detection 3 40", "Detection 3 40"], ["Fv", "hit", "Fv", "false", "VHH", "unmodelled"]]);
    for size in ["100MB", &one_picture_bytes] {
        run_report(directory.path(), &["--pictures", size]);
        assert_eq!(evaluate_in_browser(directory.path(), steps), expected);
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn page_shows_epitopes_and_competition_of_present_entries() {
    let directory = tempfile::tempdir().unwrap();
    let mut records = crate::competition::create_records();
    records[4].entry.id = HTML_INJECTION_TEXT.into();
    let mut contacts = records[2].contacts.clone();
    contacts.sort_by_key(|contact| contact.residue_number);
    let expected_numbers: Vec<i64> = contacts.iter().map(|contact| contact.residue_number).collect();
    records[2].contacts.push(ContactRow { residue_name: "NAG".into(), ..contacts[0].clone() });
    let (store, mut writer) = sample::open_store(directory.path());
    let withdrawn = records[3].clone();
    writer.commit_records(records).unwrap();
    writer
        .commit_records(vec![EntryRecord {
            entry: EntryRow { id: "stale".into(), ..withdrawn.entry.clone() },
            ..withdrawn
        }])
        .unwrap();
    crai_batch::competition::update_competition(&store, 0.8).unwrap();
    writer.commit_records(vec![sample::create_screened_record("stale", 3.0, &[])]).unwrap();
    run_report(directory.path(), &[]);
    let steps = r##"{
        rows: getTexts(".matrix .rows span"),
        cells: [0, 1, 2, 3, 4].map((row) => [0, 1, 2, 3, 4].map((column) => Number(isCellDark(".matrix", row, column, 5))).join("")),
        bins: getTexts("#competition tbody td.number"),
        pair: (clickCell(".matrix", 3, 0, 5), getTexts(".pair p")[0].replace(/\d+%/g, "N%")),
        moved: (pressKey("ArrowDown"), getTexts(".pair p")[0].split(":")[0]),
        markCounts: ["first", "second", "both"].map((name) => selectAll(`.pair mark.${name}`).length),
        bin: (click("#competition td button", "Bin 2"), [location.hash, getTexts(".matrix .rows span")]),
        searched: (enterValue("[aria-label=Bin]", ""), enterValue("#competition [type=search]", "Tilted, fragment"), getTexts(".epitope-map .rows span")),
        escaped: (enterValue("#competition [type=search]", ""), enterValue("[aria-label=Antigen]", selectAll("[aria-label=Antigen] option")[1].value), getTexts(".pair a")),
        numbers: (click("#entries .entry", "mutant"), selectAll(".epitope mark").map((mark) => Number(mark.title.slice(1)))),
        epitope: getTexts(".epitope :is(h3, p.muted, p .muted)"),
        fits: document.documentElement.scrollWidth <= innerWidth,
    }"##;
    let expected = json!({
        "rows": ["complete #1", "mutant #1", "fragment #1", "tilted #1", "complete #2"],
        "cells": ["11110", "11110", "11110", "11110", "00001"],
        "bins": ["Bin 1", "4", "Bin 2", "1"],
        "pair": "tilted #1 (bin 1) and complete #1 (bin 1). They compete: shared epitope N%, steric overlap N%, angle between approaches 30°.",
        "moved": "complete #2 (bin 2) and complete #1 (bin 1). They can bind together",
        "markCounts": [EPITOPE_SIZE, EPITOPE_SIZE, 0],
        "bin": ["#section=competition&antigen=complete%3AA&bin=2", ["complete #2"]],
        "searched": ["fragment #1", "tilted #1"],
        "escaped": [HTML_INJECTION_TEXT],
        "numbers": expected_numbers,
        "epitope": ["Epitope of detection 1 · bin 1", "Chain Z, 16 of 379 residues:", format!("Other contacts: NAG {} in chain Z", expected_numbers[0])],
        "fits": true,
    });
    assert_eq!(evaluate_in_browser(directory.path(), steps), expected);
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn matrix_of_many_antibodies_is_labelled_by_bin_until_zoomed() {
    let (directory, rng) = (tempfile::tempdir().unwrap(), &mut StdRng::seed_from_u64(1));
    let antigen = Protein::generate(200, rng);
    let create_record = |index| {
        antigen.create_record(
            &format!("map {index:03}"),
            "A",
            &[(0, [if index < 70 { 1.0 } else { -1.0 }, 0.0, 0.0])],
            rng,
        )
    };
    sample::open_store(directory.path()).1.commit_records((0..100).map(create_record).collect()).unwrap();
    run_report(directory.path(), &[]);
    let steps = r##"[
        getTexts(".matrix .rows span"),
        (enterValue("[aria-label=Bin]", ""), getTexts(".matrix .rows span")),
        [[0, 69], [0, 70], [99, 70]].map((cell) => isCellDark(".matrix", ...cell, 100)),
        (clickCell(".matrix", 80, 80, 100), getTexts(".pair p")[0].slice(11)),
        (click("#competition label", "Zoom in"), selectAll(".matrix .rows span").length),
    ]"##;
    let expected = json!([
        ["Bin 2"],
        ["Bin 1", "Bin 2"],
        [true, false, true],
        "(bin 2) competes with 29 of 99 other antibodies.",
        100
    ]);
    assert_eq!(evaluate_page(&directory.path().join("report.html"), "#section=competition&bin=2", steps), expected);
}
