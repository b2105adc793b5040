//! Runs a command, and measures it through Linux's `/proc`.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

pub struct ProcessMeasurement {
    pub seconds: f64,
    pub peak_bytes: u64,
    /// The main thread's share of all CPU time. In `run` it starts up, commits, tidies and scores: all that is done
    /// for the entries together.
    pub main_thread_fraction: f64,
}

pub fn measure_process(mut command: Command) -> ProcessMeasurement {
    let start = Instant::now();
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let read = |file: &str| fs::read_to_string(format!("/proc/{}/{file}", child.id())).unwrap();
    let (mut peak_bytes, options) = (0, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT);
    // The kernel keeps the high-water mark, so only the last few milliseconds go unseen.
    while waitid(WaitId::Pid(Pid::from_child(&child)), options).unwrap().is_none() {
        peak_bytes =
            read("status").split_once("VmHWM:").map_or(peak_bytes, |(_, rest)| 1024 * parse_field(rest, 0) as u64);
        std::thread::sleep(Duration::from_millis(2));
    }
    let seconds = start.elapsed().as_secs_f64();
    // User and system time, in hundredths of a second.
    let all = [13, 14].map(|field| parse_field(&read("stat"), field)).iter().sum::<f64>() / 100.0;
    let main_thread_fraction = (parse_field(&read("schedstat"), 0) / 1e9 / all).min(1.0);
    assert!(child.wait().unwrap().success(), "{command:?} failed");
    ProcessMeasurement { seconds, peak_bytes, main_thread_fraction }
}

fn parse_field(text: &str, field: usize) -> f64 {
    text.split_whitespace().nth(field).unwrap().parse().unwrap()
}
