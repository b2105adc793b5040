//! `crai-batch ablate`.

use std::path::PathBuf;

use super::console::{log_line, print_result};
use super::signals::SignalHandlers;
use super::train::{DataArgs, ScheduleArgs, format_count_table, print_event};
use crate::error::Result;
use crate::train::TrainingEvent;
use crate::train::ablation::run_ablations;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    data: DataArgs,
    /// The directory for ablations.csv and the trainings; the same command resumes there
    #[arg(short = 'o', long = "output", value_name = "DIR", default_value = "ablations")]
    output_directory: PathBuf,
    #[command(flatten)]
    schedule: ScheduleArgs,
}

pub fn run(args: Args) -> Result<()> {
    let print_variant_event = |variant: &str, event: TrainingEvent| {
        if matches!(event, TrainingEvent::Started { .. }) {
            log_line(format_args!("variant `{variant}`"));
        }
        print_event(event);
    };
    let (options, signals) =
        (args.schedule.to_options(&args.data, &args.output_directory), SignalHandlers::install_handlers()?);
    let results = run_ablations(&options, &print_variant_event, signals.get_token());
    if signals.is_received() {
        log_line("stopped; the same command resumes");
        signals.reraise_signal()?;
    }
    for rows in results?.chunk_by(|a, b| a.setting == b.setting) {
        let table = format_count_table(rows[0].setting, rows.iter().map(|row| (row.variant, row.counts)));
        print_result(&format!("{table}\n"))?;
    }
    Ok(())
}
