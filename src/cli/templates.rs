//! `templates`: computes the antibody templates, or that of a custom class, from structures.

use std::path::PathBuf;

use super::console::log_line;
use crate::antibody::{ChainSelection, TemplateFrame, compute_custom_template, compute_templates};
use crate::error::Result;
use crate::fs::{check_replaceable, write_output};
use crate::geometry::Kind;
use crate::structure::{Structure, find_structure_files};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("definition").required(true).args(["frame", "reference"]))]
pub struct Args {
    /// PDB or mmCIF files, plain or gzipped, or directories of them
    #[arg(required = true, value_name = "STRUCTURE")]
    structures: Vec<PathBuf>,
    /// Compute the Fv and VHH templates in this frame: a table of the Cα positions of conserved residues
    #[arg(long = "frame", value_name = "TSV")]
    frame: Option<PathBuf>,
    /// Compute the template of a custom class, from the domains that align to --chains of this structure
    #[arg(long = "reference", value_name = "STRUCTURE", requires_all = ["selections", "kind"])]
    reference: Option<PathBuf>,
    /// The reference domain: one or two comma-separated chains, each as CHAIN or CHAIN:FIRST-LAST
    #[arg(long = "chains", value_name = "CHAINS", value_delimiter = ',', conflicts_with = "frame")]
    selections: Vec<ChainSelection>,
    /// The name of the custom class, which becomes the `kind` of its detections
    #[arg(long = "class", value_name = "NAME", value_parser = parse_class_name, conflicts_with = "frame")]
    kind: Option<Kind>,
    /// The file to write, for `train --templates`
    #[arg(short = 'o', long = "output", value_name = "FILE", default_value = "templates.safetensors")]
    output: PathBuf,
}

fn parse_class_name(text: &str) -> Result<Kind, &'static str> {
    Kind::from_name(text).ok_or("expected a lowercase letter, then up to 14 lowercase letters, digits or underscores")
}

pub fn run(args: Args) -> Result<()> {
    check_replaceable(&args.output)?;
    let files = find_structure_files(&args.structures)?;
    let (templates, averaged) = match (&args.frame, args.reference.as_ref().zip(args.kind)) {
        (Some(frame), _) => {
            let (templates, [fv_count, vhh_count]) = compute_templates(&files, &TemplateFrame::read(frame)?)?;
            (templates, format!("{fv_count} Fvs and {vhh_count} VHHs"))
        }
        (None, Some((reference, kind))) => {
            let (templates, member_count) =
                compute_custom_template(kind, &Structure::read(reference)?, &args.selections, &files)?;
            (templates, format!("{member_count} members of class {}", kind.name()))
        }
        (None, None) => unreachable!("the parser requires --frame, or --reference with --class"),
    };
    write_output(&args.output, |writer| Ok(writer.write_all(&templates.to_bytes())?))?;
    log_line(format_args!("Averaged {averaged} from {} structures into {}", files.len(), args.output.display()));
    Ok(())
}
