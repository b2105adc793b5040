//! Enforces the dependency rules of `docs/architecture.md` on the source text.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Top-level modules, from the lowest layer to the highest. A module may import only from lower layers.
const LAYERS: &[&[&str]] = &[
    &["error"],
    &["geometry"],
    &["numeric", "fs", "runtime"],
    &["map", "structure", "nn"],
    &["template"],
    &["antibody", "schema"],
    &["model", "truth", "archive", "modeling"],
    &["detect", "score", "store", "manifest", "simulate"],
    &["competition"],
    &["dataset", "report"],
    &["pipeline", "train"],
    &["cli"],
];

/// Tokens that may appear only in files whose path contains one of the given fragments.
const CONFINED_TOKENS: &[(&[&str], &[&str])] = &[
    (&["clap::", "indicatif::", "signal_hook::", "anyhow", "println!", "eprint!", "stdout()", "stderr()"], &["cli/"]),
    (&["arrow_array::", "parquet::"], &["schema/", "store/"]),
    (&["cudarc::"], &["cuda"]),
    (&["unsafe "], &["nn/cpu/", "cuda", "numeric/simd.rs", "runtime/allocator.rs", "runtime/limits.rs"]),
];

/// Returns the code of each library file by its path under `src/`, without comments and unit tests.
fn read_sources() -> BTreeMap<String, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = BTreeMap::new();
    for entry in walkdir::WalkDir::new(&root) {
        let path = entry.unwrap().into_path();
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/");
        if name.ends_with(".rs") && !name.contains("tests") && name != "lib.rs" && name != "main.rs" {
            let text = std::fs::read_to_string(&path).unwrap();
            let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            sources
                .insert(name, lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"));
        }
    }
    assert!(sources.len() > 100, "found only {} source files", sources.len());
    sources
}

/// Returns the identifier that follows each occurrence of `prefix` in `code`, or each one in a list in braces.
fn list_identifiers_after<'a>(code: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let suffixes = code.split(prefix).skip(1);
    let paths = suffixes.flat_map(|suffix| match suffix.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(str::trim).collect(),
        None => vec![suffix],
    });
    let names = paths.filter_map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next());
    names.filter(|name| !name.is_empty()).collect()
}

fn get_layer(module: &str) -> usize {
    LAYERS.iter().position(|layer| layer.contains(&module)).unwrap_or_else(|| panic!("`{module}` is not in LAYERS"))
}

#[test]
fn modules_import_only_from_lower_layers() {
    let mut violations = Vec::new();
    for (path, code) in &read_sources() {
        let module = path.split(['/', '.']).next().unwrap();
        for imported in list_identifiers_after(code, "crate::") {
            if imported != module && get_layer(imported) >= get_layer(module) {
                violations.push(format!("{path} imports {imported}"));
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn sibling_files_do_not_import_each_other_cyclically() {
    let sources = read_sources();
    let list_siblings = |path: &str| -> Vec<String> {
        let directory = Path::new(path).parent().unwrap().to_str().unwrap();
        let prefixes = ["super::".to_owned(), format!("crate::{}::", directory.replace('/', "::"))];
        let names = prefixes.iter().flat_map(|prefix| list_identifiers_after(&sources[path], prefix));
        names
            .map(|name| format!("{directory}/{name}.rs"))
            .filter(|file| file != path && sources.contains_key(file))
            .collect()
    };
    let mut imports: BTreeMap<_, _> = sources.keys().map(|path| (path.clone(), list_siblings(path))).collect();
    // Removing files that import no remaining file leaves exactly the cycles and their importers.
    while let Some(leaf) = imports.iter().find(|(_, files)| files.iter().all(|file| !imports.contains_key(file))) {
        imports.remove(&leaf.0.clone());
    }
    assert!(imports.is_empty(), "{imports:#?}");
}

#[test]
fn libraries_output_and_unsafe_code_stay_in_their_modules() {
    let mut violations = Vec::new();
    for (path, code) in &read_sources() {
        for (tokens, allowed_paths) in CONFINED_TOKENS {
            if !allowed_paths.iter().any(|fragment| path.contains(fragment)) {
                violations.extend(
                    tokens.iter().filter(|token| code.contains(*token)).map(|token| format!("{path}: {token}")),
                );
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}
