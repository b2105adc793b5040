//! Manifests, tables, queries and the report, as other programs see them.

mod antigen_sample;
#[path = "../common/mod.rs"]
mod common;
mod competition;
mod history;
mod manifests;
mod queries;
mod report;
mod sample;
mod tables;
