//! Streaming readers for PDB and mmCIF files. The content determines the compression and the format.

mod builder;
mod cif;
mod lines;
mod mmcif;
mod model_copies;
mod pdb;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use lines::LineReader;

use super::model::Structure;
use crate::error::{Classify, Context, Error, ErrorKind, Result, ensure};

impl Structure {
    /// Reads the PDB or mmCIF file at `path`, which may be gzipped.
    pub fn read(path: &Path) -> Result<Structure> {
        let file = File::open(path).map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, error),
            _ => Error::new(ErrorKind::Fetch, error),
        });
        let structure = file.and_then(|file| parse_structure(BufReader::with_capacity(lines::BUFFER_BYTES, file)));
        structure.with_context(|| format!("cannot read the structure {}", path.display()))
    }

    /// Parses the content of a PDB or mmCIF file, which may be gzipped.
    pub fn from_bytes(bytes: &[u8]) -> Result<Structure> {
        parse_structure(bytes)
    }
}

fn parse_structure(source: impl BufRead) -> Result<Structure> {
    let mut lines = LineReader::new(source)?;
    let parse = if lines.is_cif()? { mmcif::parse_mmcif } else { pdb::parse_pdb };
    let (builder, symmetry) = parse(&mut lines).with_context(|| format!("at line {}", lines.line_number))?;
    lines.verify_checksum()?;
    ensure!(!builder.is_empty(), InvalidStructure, "the file has no atoms; expected PDB or mmCIF, plain or gzipped");
    Ok(Structure { operators: symmetry.expand_operators(&builder.assembly_chain_names)?, chains: builder.chains })
}

/// Returns the files in `inputs`, and the structure files at any depth under the directories in `inputs`.
pub fn find_structure_files(inputs: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for input in inputs {
        let previous_count = files.len();
        // The order is fixed because it determines the rounding of floating-point sums over the files.
        for entry in walkdir::WalkDir::new(input).follow_links(true).sort_by_file_name() {
            let entry = entry.or_kind(ErrorKind::InvalidArgument, || format!("cannot list {}", input.display()))?;
            // Only an explicit argument may be a FIFO, since opening one blocks until it has a writer.
            let is_selected = match entry.depth() {
                0 => !entry.file_type().is_dir(),
                _ => entry.file_type().is_file() && is_structure_file_name(&entry.file_name().to_string_lossy()),
            };
            if is_selected {
                files.push(entry.into_path());
            }
        }
        ensure!(files.len() > previous_count, InvalidArgument, "{} holds no .pdb, .ent or .cif file", input.display());
    }
    Ok(files)
}

fn is_structure_file_name(name: &str) -> bool {
    let name = name.to_lowercase();
    let suffix = name.trim_end_matches(".gz").rsplit_once('.').map_or("", |(_, suffix)| suffix);
    let is_pdb = suffix.trim_end_matches(|c: char| c.is_ascii_digit()) == "pdb";
    !name.starts_with('.') && (is_pdb || ["ent", "cif", "mmcif"].contains(&suffix))
}
