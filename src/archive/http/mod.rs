//! HTTP downloads with a connection limit for each host, a read timeout, retries and resumption.

mod client;
mod download;

pub(super) use client::HttpClient;
pub(crate) use client::Refusal;
pub use client::{NotFound, RequestPolicy, Requirement};
pub(super) use download::{download, probe_file};
