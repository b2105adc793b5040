//! The ChimeraX scripts that open placed models over their map. They use only commands that ChimeraX 1.7 has.

use std::path::PathBuf;

use serde_json::json;

use crate::schema::file_names::COMPLEXES_DIRECTORY;
use crate::schema::rows::{AntigenStatus, ContactRow, DetailTable, DetectionRow, EntryRecord, EntryRow};

const PYTHON_PREAMBLE: &str = include_str!("chimerax.py");

/// Where ChimeraX finds a map or a structure.
#[derive(Clone, Debug)]
pub enum ScriptSource {
    /// A file, by its path relative to the script and its absolute path. The first that exists is opened.
    File { relative_path: PathBuf, absolute_path: PathBuf },
    /// A file of an EMDB mirror, with the digits of the id to fetch if neither path exists.
    Mirror { relative_path: PathBuf, absolute_path: PathBuf, digits: String },
    /// A redacted URL.
    Url(String),
    /// The digits of an EMDB id, or a PDB id.
    Archive(String),
}

/// What the scripts of one entry open beside the placed models.
#[derive(Clone, Debug)]
pub struct Scene {
    pub map: ScriptSource,
    /// The voxel size that overrides the map's header, and the resulting position of the first voxel, in Å.
    pub grid_override: Option<(f64, [f64; 3])>,
    /// The `volume` operations that correct the map, each with its options.
    pub operations: Vec<(&'static str, &'static str)>,
    pub structures: Vec<ScriptSource>,
    /// The name of the entry's file in `complexes/`, which is opened instead of the placed models.
    pub complex_file_name: Option<String>,
    /// The arguments of `color_epitopes` that [`format_epitope_arguments`] returns.
    pub epitope_arguments: Option<String>,
}

/// The scripts of one entry.
pub struct Scripts {
    /// The content of the `.cxc` file.
    pub commands: String,
    /// The content of the `.py` file, which is needed unless ChimeraX fetches every file and there is no epitope.
    pub python: Option<String>,
}

/// Returns the scripts for the placed models in `STEM.EXTENSION`. `stem` must be an encoded file stem, because ChimeraX
/// has no escapes in quoted names. For the same reason, paths and URLs appear only in the Python script.
pub fn render_scripts(scene: &Scene, stem: &str, extension: &str) -> Scripts {
    // Models are selected by name, because their numbers depend on what the session already contains.
    // ChimeraX 1.7 fails on the case-sensitive operator `==`.
    let [models, map] = ["antibodies", "map"].map(|role| format!("##name=\"{stem}_{role}\""));
    let run_python = |argument: &str| format!("runscript \"./{stem}.py\" {argument}\n");
    let mut python_calls = String::new();

    // The placed models come first, so that they are shown even if the map cannot be opened.
    let path = match &scene.complex_file_name {
        Some(file_name) => format!("../{COMPLEXES_DIRECTORY}/{file_name}"),
        None => format!("./{stem}.{extension}"),
    };
    let mut model_names = vec![format!("{stem}_antibodies")];
    let mut commands = format!("open \"{path}\" name \"{stem}_antibodies\"\n");
    commands += &format!("color {models} bychain\ncartoon {models}\nhide {models} atoms\n");
    if let ScriptSource::Archive(digits) = &scene.map {
        commands += &format!("open emdb:{digits} transferMethod https name \"{stem}_map\"\n");
    } else {
        commands += &run_python("map");
        python_calls += &render_python_call("map", &scene.map, get_map_suffix, &format!("{stem}_map"));
    }
    if let Some((voxel_size, [x, y, z])) = scene.grid_override {
        // `voxelSize` also rescales the origin, even one in the same command.
        commands += &format!("volume {map} voxelSize {voxel_size}\nvolume {map} origin {x},{y},{z}\n");
    }
    if !scene.operations.is_empty() {
        commands += &run_python("corrections");
        let arguments = format!("{}, {}", json!(scene.operations), json!(format!("{stem}_map")));
        python_calls += &format!("if is_requested(\"corrections\"):\n    correct_map(session, {arguments})\n");
    }
    commands += &format!("volume {map} style surface color lightgray transparency 0.6\nview\n");
    for (structure, number) in scene.structures.iter().zip(1..) {
        let argument = format!("structure_{number}");
        let model_name = format!("{stem}_{argument}");
        if let ScriptSource::Archive(id) = structure {
            commands += &format!("open pdb:{id} name \"{model_name}\"\n");
        } else {
            commands += &run_python(&argument);
            python_calls += &render_python_call(&argument, structure, get_structure_suffix, &model_name);
        }
        model_names.push(model_name);
    }
    if let Some(arguments) = &scene.epitope_arguments {
        commands += &run_python("epitopes");
        let model_names = json!(model_names);
        python_calls +=
            &format!("if is_requested(\"epitopes\"):\n    color_epitopes(session, {model_names}, {arguments})\n");
    }
    let python = (!python_calls.is_empty()).then(|| format!("{PYTHON_PREAMBLE}\n\n{python_calls}"));
    Scripts { commands, python }
}

/// Returns the detections' centres and the contacts of `record` as Python arguments, or `None` if it has no contacts.
pub fn format_epitope_arguments(row: &EntryRow, record: &EntryRecord) -> Option<String> {
    let detections = DetectionRow::get_rows(record);
    let round_length = |length: f64| (length * 100.0).round() / 100.0;
    let centres: Vec<_> =
        detections.iter().map(|row| <[f64; 3]>::from(row.pose.translation).map(round_length)).collect();
    // The last contact with a residue sets its colour. ChimeraX opens no symmetry copies, so their contacts come first.
    let mut contacts: Vec<&ContactRow> = record.contacts.iter().collect();
    contacts.sort_by_key(|contact| (contact.copy.is_none(), std::cmp::Reverse(contact.rank)));
    let encode_contact = |contact: &ContactRow| {
        let index = detections.iter().position(|detection| detection.rank == contact.rank)?;
        let (code, distance) = (contact.insertion_code.as_deref().unwrap_or(""), round_length(contact.distance.into()));
        Some(json!([index, contact.chain, contact.residue_number, code, contact.residue_name, distance]))
    };
    let contacts: Vec<_> = contacts.into_iter().filter_map(encode_contact).collect();
    let is_docked = if row.modeling.antigen_status == Some(AntigenStatus::Docked) { "True" } else { "False" };
    (!contacts.is_empty()).then(|| format!("{}, {}, {is_docked}", json!(centres), json!(contacts)))
}

/// Returns the Python statement that opens `source` if the script is run with `argument`.
fn render_python_call(argument: &str, source: &ScriptSource, get_suffix: fn(&str) -> &str, model_name: &str) -> String {
    let format_paths = |paths: [&PathBuf; 2]| paths.map(|path| path.to_string_lossy().into_owned()).to_vec();
    let names = match source {
        ScriptSource::File { relative_path, absolute_path } => format_paths([relative_path, absolute_path]),
        ScriptSource::Mirror { relative_path, absolute_path, digits } => {
            [format_paths([relative_path, absolute_path]), vec![format!("emdb:{digits}")]].concat()
        }
        ScriptSource::Url(name) | ScriptSource::Archive(name) => vec![name.clone()],
    };
    let lowercase_name = names[0].to_lowercase();
    let is_url = matches!(source, ScriptSource::Url(_));
    let path = lowercase_name.split(|character| is_url && character == '?').next().unwrap_or_default();
    let suffix = get_suffix(path.trim_end_matches(".gz").trim_end_matches(".bz2"));
    // JSON strings and arrays are also Python literals.
    let arguments = [json!(names), json!(suffix), json!(model_name)].map(|value| value.to_string()).join(", ");
    format!("if is_requested(\"{argument}\"):\n    open_first_source(session, {arguments})\n")
}

/// Returns the suffix under which ChimeraX reads the map at `path` with the origin convention that this program used.
fn get_map_suffix(path: &str) -> &str {
    [".map", ".ccp4", ".rec"].into_iter().find(|suffix| path.ends_with(suffix)).unwrap_or(".mrc")
}

fn get_structure_suffix(path: &str) -> &str {
    if path.ends_with("cif") { ".cif" } else { ".pdb" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_file_source(path: &str) -> ScriptSource {
        ScriptSource::File { relative_path: format!("..{path}").into(), absolute_path: path.into() }
    }

    fn create_scene(map: ScriptSource) -> Scene {
        let (operations, structures) = (Vec::new(), Vec::new());
        Scene { map, grid_override: None, operations, structures, complex_file_name: None, epitope_arguments: None }
    }

    fn render_map_scripts(map: ScriptSource) -> Scripts {
        render_scripts(&create_scene(map), "a", "cif")
    }

    #[test]
    fn archive_entry_is_fetched_over_https_with_origin_after_voxel_size() {
        let scene = Scene {
            grid_override: Some((1.1, [-4.0, 0.0, 2.5])),
            structures: vec![ScriptSource::Archive("1abc".into())],
            ..create_scene(ScriptSource::Archive("0057".into()))
        };
        let Scripts { commands, python } = render_scripts(&scene, "x", "pdb");
        let expected = "open emdb:0057 transferMethod https name \"x_map\"\nvolume ##name=\"x_map\" voxelSize 1.1\n\
                        volume ##name=\"x_map\" origin -4,0,2.5\n";
        assert!(
            commands.contains(expected) && commands.ends_with("\nopen pdb:1abc name \"x_structure_1\"\n"),
            "{commands}"
        );
        assert!(!commands.contains("last-opened") && python.is_none());
    }

    #[test]
    fn map_suffix_preserves_origin_convention() {
        let cases = [
            (create_file_source("/x.MAP.GZ"), ".map"),
            (create_file_source("/x.rec.bz2"), ".rec"),
            (create_file_source("/x.vol"), ".mrc"),
            (ScriptSource::Url("https://example.org/x.map.gz?v=1.mrc".into()), ".map"),
        ];
        for (source, suffix) in cases {
            assert!(render_map_scripts(source).python.unwrap().ends_with(&format!(", \"{suffix}\", \"a_map\")\n")));
        }
    }

    #[test]
    fn path_never_becomes_a_command() {
        for path in ["/a\nexit\n.mrc", "/a\" ; exit ; \".mrc", "/a\rexit.mrc"] {
            assert!(!render_map_scripts(create_file_source(path)).commands.contains("exit"), "{path:?}");
        }
    }
}
