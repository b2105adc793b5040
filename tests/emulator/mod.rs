//! Builds the emulator, a replacement for the CUDA driver, and runs processes on it.
#![allow(dead_code, reason = "each test binary uses its own subset")]

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

/// Environment variables that configure the emulator; `driver.cpp` lists them.
pub type Environment<'a> = &'a [(&'a str, &'a str)];

/// Compiles the emulator with the kernels in `kernel_directory`, and returns the directory of its `libcuda.so.1`.
pub fn build_driver(name: &str, kernel_directory: &Path, extra_flags: &[&str]) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::create_dir_all(&directory).unwrap();
    // The coroutines have their own stacks, so the sanitizer checks only the heap: device and shared memory.
    let flags = "-std=c++17 -O2 -g1 -mf16c -mavx2 -shared -fPIC -fno-strict-aliasing -fno-semantic-interposition \
                 -fsanitize=address,alignment -fno-sanitize-recover=all --param=asan-stack=0 -Wl,-Bsymbolic";
    let library = tempfile::NamedTempFile::new_in(&directory).unwrap().into_temp_path();
    let mut compiler = Command::new("g++");
    compiler.args(flags.split_whitespace()).args(extra_flags).arg("-I").arg(kernel_directory);
    compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/driver.cpp")).arg("-o").arg(&library);
    assert!(compiler.status().unwrap().success());
    library.persist(directory.join("libcuda.so.1")).unwrap();
    directory
}

/// A line of the emulator's log.
pub struct LaunchRecord {
    pub kernel: String,
    pub gpu: usize,
    pub batch_size: usize,
    pub first_plane: usize,
}

/// A finished process that ran on the emulator.
pub struct EmulatedRun {
    pub output: Output,
    pub launches: Vec<LaunchRecord>,
}

impl EmulatedRun {
    pub fn from_command(mut command: Command, driver_directory: &Path, environment: Environment) -> EmulatedRun {
        let sanitizer = Command::new("g++").arg("-print-file-name=libasan.so").output().unwrap().stdout;
        let log = tempfile::NamedTempFile::new().unwrap();
        command.env("LD_PRELOAD", String::from_utf8(sanitizer).unwrap().trim()).env("ASAN_OPTIONS", "detect_leaks=0");
        command.env("LD_LIBRARY_PATH", driver_directory).env("EMULATOR_LOG", log.path());
        command.env_remove("SLURM_JOB_ID").env_remove("CUDA_VISIBLE_DEVICES").envs(environment.iter().copied());
        let output = command.output().unwrap();
        let parse_line = |line: &str| {
            let fields: Vec<_> = line.split(' ').collect();
            let [gpu, batch_size, first_plane] = [1, 2, 3].map(|index| fields[index].parse().unwrap());
            LaunchRecord { kernel: fields[0].to_owned(), gpu, batch_size, first_plane }
        };
        EmulatedRun { output, launches: std::fs::read_to_string(log).unwrap().lines().map(parse_line).collect() }
    }

    pub fn from_arguments(arguments: &[&str], driver_directory: &Path, environment: Environment) -> EmulatedRun {
        let mut command = crate::common::crai_batch();
        command.args(arguments);
        EmulatedRun::from_command(command, driver_directory, environment)
    }

    pub fn get_text(&self) -> String {
        String::from_utf8_lossy(&[&self.output.stdout[..], &self.output.stderr].concat()).into()
    }

    #[track_caller]
    pub fn assert_exit(self, expected_status: i32, expected_text: &str) -> EmulatedRun {
        let text = self.get_text();
        assert!(self.output.status.code() == Some(expected_status) && text.contains(expected_text), "{text}");
        self
    }
}

/// Reruns the calling test on the emulator once for each of `environments`, and calls `body` in those processes.
/// Returns their runs in the parent, and none in a child.
pub fn run_in_emulator(
    driver_directory: &LazyLock<PathBuf>,
    environments: &[Environment],
    body: impl FnOnce(),
) -> Vec<EmulatedRun> {
    if std::env::var_os("EMULATOR_LOG").is_some() {
        body();
        return Vec::new();
    }
    let run_child = |environment: &Environment| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap()]);
        EmulatedRun::from_command(command, driver_directory, environment).assert_exit(0, "1 passed")
    };
    environments.iter().map(run_child).collect()
}
