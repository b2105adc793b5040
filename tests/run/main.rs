//! `run`, `sweep`, `slurm` and `dataset`, tested through the binary. Every URL points to loopback.

mod changes;
#[path = "../common/mod.rs"]
mod common;
mod dataset;
mod durability;
mod fetch;
mod fixture;
mod local;
mod outage;
mod projects;
mod server;
mod settings;
mod slurm;
mod sweep;
