//! Published tables that are valid manifests.

use crai_batch::manifest::read_inputs;
use crai_batch::schema::input::InputEntry;

use crate::common::shared;

fn read_shared_manifest(relative_path: &str) -> Vec<InputEntry> {
    read_inputs(&[shared(relative_path).to_str().unwrap().to_owned()]).unwrap().entries
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn paper_splits_give_published_system_counts_and_all_antibodies() {
    for (kind, system_counts) in [("fab", [722, 155, 155]), ("vhh", [278, 60, 60])] {
        for order in ["", "sorted_"] {
            for (split, system_count) in ["train", "val", "test"].into_iter().zip(system_counts) {
                let name = format!("published-crai/splits/{kind}_{order}filtered_{split}.csv");
                let (entries, text) = (read_shared_manifest(&name), std::fs::read_to_string(shared(&name)).unwrap());
                assert_eq!(entries.len(), system_count, "{name}");
                assert_eq!(
                    entries.iter().map(|entry| entry.chain_pairs.len()).sum::<usize>(),
                    text.lines().count() - 1
                );
            }
        }
    }
}

#[test]
#[cfg_attr(not(shared), ignore = "needs CRAI_SHARED")]
fn emdb_search_export_gives_one_entry_per_row() {
    let entries = read_shared_manifest("service-samples/emdb_search_6_fields.csv");
    assert_eq!((entries.len(), &*entries[0].id, entries[0].resolution), (534, "EMD-50504", Some(6.0)));
    assert!(entries.iter().any(|entry| entry.structures.len() == 3));

    let entries = read_shared_manifest("service-samples/emdb_search_39_fields.csv");
    assert_eq!((entries.len(), entries[0].structures[0].to_string()), (3, "8s1p".into()));
    assert_eq!(entries[0].extra["title"], "YlmH bound to PtRNA-50S");
}
