//! The documented queries, in real DuckDB.

use std::path::Path;

use serde_json::{Value, json};

use crate::common::oracle;
use crate::sample;

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn documented_queries_return_expected_rows() {
    let directory = tempfile::tempdir().unwrap();
    sample::write_results(&directory.path().join("results"));
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/queries.md");
    let results: Value = serde_json::from_str(&oracle("run_queries.py", &[&page, directory.path()])).unwrap();
    let expected = json!({
        "Every detection": [
            "EMD-10000 1 vhh 0.9 10 20 30",
            "EMD-9999 1 fv 0.99 10 20 30",
            "EMD-9999 2 vhh 0.8 20 20 30",
            "coarse.mrc 1 vhh 0.7 10 20 30",
            "withdrawn 1 vhh 0.6 10 20 30",
        ],
        "Nanobody maps better than 4 Å": ["EMD-10000 2.5 1 None", "EMD-9999 3 1 Spike at 3 Å"],
        "Maps with more antibodies than their model": ["EMD-9999 1abc 2 1"],
        "Modelled antibodies that were missed": ["EMD-10000 fv 2abc H L"],
        "Near misses": ["EMD-9999 vhh 0.3"],
        "Failures by cause": ["failed truncated 2 cut 1", "failed not found 1 gone", "skipped tomogram 1 tomogram"],
        "Results whose latest attempt failed": ["coarse.mrc 1 coarse.mrc: not found"],
        "Time by stage": ["fetch 16 4", "prepare 8 2", "infer 4 1", "fit 2 0.5"],
        "A manifest's own columns": ["gold 2 1"],
        "The benchmark's summary": ["all thresh fv 2 50 66.7 0.5 1.25"],
    });
    assert_eq!(results, expected);
}
