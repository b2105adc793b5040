//! Prints `assets/constant_domains.json`, computed from the structure files and directories in the arguments.

use std::path::PathBuf;

use crai_batch::antibody::compute_constant_templates;
use crai_batch::error::Result;
use crai_batch::structure::find_structure_files;

fn main() -> Result<()> {
    let inputs: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    println!("{}", compute_constant_templates(&find_structure_files(&inputs)?)?);
    Ok(())
}
