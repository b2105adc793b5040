//! `slurm`: submits a run or a sweep as job arrays, and a closing job that depends on them.
//!
//! Submission executes the same script that `--print` shows.

use std::path::Path;
use std::process::Command;

use clap::{CommandFactory, Parser};

use super::console::{log_line, print_result};
use super::{run, sweep};
use crate::error::{Classify, Context, ErrorKind, Result, ensure};
use crate::pipeline::initialize_output_directory;

/// The largest array index that Slurm accepts with the default `MaxArraySize` of 1001.
const MAX_TASKS_PER_ARRAY: usize = 1000;
/// Variables of an enclosing allocation. Slurm exports them to a new job, and overwrites only those that it sets.
const INHERITED_LIMIT_VARIABLES: &str = "SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_CPUS_PER_TASK";
/// The long `sbatch` options that request GPUs or are valid only with GPUs. Each takes a value.
const GPU_OPTIONS: [&str; 13] = [
    "gpus",
    "gpus-per-node",
    "gpus-per-socket",
    "gpus-per-task",
    "gpu-bind",
    "gpu-freq",
    "gres",
    "gres-flags",
    "cpus-per-gpu",
    "mem-per-gpu",
    "ntasks-per-gpu",
    "tres-bind",
    "tres-per-task",
];

#[derive(clap::Args)]
#[command(
    after_help = "Example: crai-batch slurm --shards 16 --sbatch '-c 8 --mem=32G -t 4:00:00' run maps.csv -o results"
)]
pub struct Args {
    /// Number of array tasks
    #[arg(long = "shards", value_name = "N", default_value = "4", value_parser = clap::value_parser!(u16).range(1..))]
    shard_count: u16,
    /// Run at most N tasks at once
    #[arg(long = "max-running", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_running_tasks: Option<u16>,
    /// Options for sbatch, quoted as for a shell; may be repeated
    #[arg(long = "sbatch", value_name = "OPTIONS", allow_hyphen_values = true, value_parser = parse_sbatch_options)]
    task_options: Vec<SbatchOptions>,
    /// Options for the closing job [default: those of --sbatch, without the GPU options]
    #[arg(long = "close-sbatch", value_name = "OPTIONS", allow_hyphen_values = true)]
    #[arg(value_parser = parse_sbatch_options)]
    closing_options: Option<SbatchOptions>,
    /// Print the script that would submit the jobs, and submit nothing
    #[arg(long = "print")]
    print_script: bool,
    /// `run` or `sweep`, with its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

#[derive(Clone)]
struct SbatchOptions(Vec<String>);

#[derive(Parser)]
#[command(name = "crai-batch slurm", no_binary_name = true)]
enum TaskCommand {
    Run(run::Args),
    Sweep(sweep::Args),
}

pub fn run(args: Args, program: &Path) -> Result<()> {
    let task = TaskCommand::try_parse_from(&args.command).unwrap_or_else(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        // Unlike clap's own output, this redacts a URL in the rejected value.
        log_line(&error);
        std::process::exit(error.exit_code())
    });
    let screening = match &task {
        TaskCommand::Run(run) => &run.screening,
        TaskCommand::Sweep(sweep) => &sweep.screening,
    };
    if screening.resources.shard.is_some() {
        let message = "each task gets its own --shard; use --shards N";
        TaskCommand::command().error(clap::error::ErrorKind::ArgumentConflict, message).exit();
    }
    let script = build_script(&args, program, &std::env::current_dir()?, &screening.output_directory)?;
    if args.print_script {
        return Ok(print_result(&script)?);
    }
    // Errors that would fail every task are reported before the jobs wait in the queue.
    let inputs = match &task {
        TaskCommand::Run(run) => run.read_inputs()?,
        TaskCommand::Sweep(sweep) => sweep.get_inputs(),
    };
    initialize_output_directory(screening.create_request(inputs)?)?;
    let status = Command::new("sh").arg("-c").arg(script).status().context("cannot start sh")?;
    ensure!(
        status.success(),
        InvalidArgument,
        "cannot submit all jobs; check that sbatch is on the PATH, and the options in --sbatch and --close-sbatch. \
         Any job that is listed above remains queued"
    );
    Ok(())
}

fn build_script(args: &Args, program: &Path, working_directory: &Path, output_directory: &Path) -> Result<String> {
    let output_directory = working_directory.join(output_directory);
    let log_directory = output_directory.join("slurm");
    // In a log's path, Slurm reads % as the start of a file name pattern.
    let escaped_log_directory = convert_to_str(&log_directory)?.replace('%', "%%");
    let build_sbatch = |job_name: &str, log_pattern: &str, options: &[String]| -> Result<String> {
        let log_path = quote(&format!("{escaped_log_directory}/{log_pattern}.log"))?;
        let options = options.iter().map(|option| quote(option)).collect::<Result<Vec<_>>>()?.join(" ");
        Ok(format!(
            "sbatch --parsable --job-name={job_name} --requeue --open-mode=append --output={log_path} {options}"
        ))
    };
    let quote_path = |path: &Path| quote(convert_to_str(path)?);
    let invocation = format!("cd {} && exec {}", quote_path(working_directory)?, quote_path(program)?);
    let quoted_command = args.command.iter().map(|argument| quote(argument)).collect::<Result<Vec<_>>>()?;
    let (subcommand, arguments) = (&quoted_command[0], quoted_command[1..].join(" "));
    let task_options: Vec<String> = args.task_options.iter().flat_map(|options| options.0.clone()).collect();
    let submit_array = build_sbatch("crai-batch", "%A_%a", &task_options)?;
    let throttle = args.max_running_tasks.map_or(String::new(), |task_count| format!("%{task_count}"));
    let (shard_count, log_directory) = (usize::from(args.shard_count), quote_path(&log_directory)?);

    let mut script =
        format!("#!/bin/sh\nset -e\nmkdir -p {log_directory}\nunset {INHERITED_LIMIT_VARIABLES}\narrays=\n");
    for offset in (0..shard_count).step_by(MAX_TASKS_PER_ARRAY) {
        let task_count = MAX_TASKS_PER_ARRAY.min(shard_count - offset);
        let shard = format!("\"$((SLURM_ARRAY_TASK_ID + {offset}))/{shard_count}\"");
        let task = quote(&format!("{invocation} {subcommand} --shard {shard} {arguments}"))?;
        // Slurm throttles each array separately, so throttled arrays run one after another.
        let dependency = if offset > 0 && !throttle.is_empty() { " --dependency=\"afterany$arrays\"" } else { "" };
        script += &format!(
            r#"array=$({submit_array} \
    --array=1-{task_count}{throttle}{dependency} --wrap={task})
arrays="$arrays:${{array%%;*}}"
echo "Submitted job array ${{array%%;*}} with {task_count} tasks. Logs:" {log_directory}
"#
        );
    }

    let closing_options = args.closing_options.clone().map_or_else(|| remove_gpu_options(&task_options), |o| o.0);
    let submit_closing_job = build_sbatch("crai-batch-close", "%j_close", &closing_options)?;
    let closing_task = quote(&format!("{invocation} compact {}", quote_path(&output_directory)?))?;
    let gpu_variables = GPU_OPTIONS.map(|name| format!("SBATCH_{}", name.to_uppercase().replace('-', "_"))).join(" ");
    script += &format!(
        r#"unset {gpu_variables}
closing=$({submit_closing_job} \
    --dependency="afterany$arrays" --wrap={closing_task})
echo "Submitted job ${{closing%%;*}}, which compacts and scores once they have ended."
"#
    );
    Ok(script)
}

/// Returns `options` without those in [`GPU_OPTIONS`] and `-G`, and without their values.
fn remove_gpu_options(options: &[String]) -> Vec<String> {
    let mut retained = Vec::new();
    let mut options = options.iter();
    while let Some(option) = options.next() {
        let long_name = option.strip_prefix("--").and_then(|rest| rest.split('=').next());
        let has_attached_value = match long_name {
            Some(name) if GPU_OPTIONS.contains(&name) => option.contains('='),
            _ if option.starts_with("-G") => option != "-G",
            _ => {
                retained.push(option.clone());
                continue;
            }
        };
        if !has_attached_value {
            options.next();
        }
    }
    retained
}

fn quote(argument: &str) -> Result<String> {
    shlex::try_quote(argument).map(Into::into).or_kind(ErrorKind::InvalidArgument, || "cannot quote an argument")
}

fn convert_to_str(path: &Path) -> Result<&str> {
    path.to_str().or_kind(ErrorKind::InvalidArgument, || format!("the path {path:?} is not UTF-8"))
}

fn parse_sbatch_options(text: &str) -> Result<SbatchOptions> {
    let options = shlex::split(text).or_kind(ErrorKind::InvalidArgument, || "a quote is not closed")?;
    let is_reserved = |option: &String| ["--array", "-a", "--wrap"].iter().any(|name| option.starts_with(name));
    ensure!(
        !options.iter().any(is_reserved),
        InvalidArgument,
        "crai-batch sets --array and --wrap itself; use --shards and --max-running"
    );
    Ok(SbatchOptions(options))
}
