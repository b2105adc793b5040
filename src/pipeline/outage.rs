//! Detection of outages: a circuit breaker for each shared resource, and probes that tell a failing host
//! from a failing file.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::archive::{Archive, ChecksumMismatch, Location, Refusal};
use crate::error::{Error, ErrorKind, Result};

/// The number of consecutive failures of one resource after which no further entry uses it.
const MAX_CONSECUTIVE_FAILURES: usize = 8;

/// Something that entries share, and that can fail for all of them at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    /// The origin of a map's URL, or an empty string for the file system.
    Host(String),
    Cache,
    Device,
}

struct FailureStreak {
    length: usize,
    last_kind: ErrorKind,
    last_message: String,
}

impl FailureStreak {
    fn is_outage(&self) -> bool {
        self.length >= MAX_CONSECUTIVE_FAILURES
    }
}

/// Counts consecutive environment failures. An outage of one host does not stop the entries of other hosts.
#[derive(Default)]
pub struct OutageMonitor {
    streaks: Mutex<BTreeMap<Resource, FailureStreak>>,
    /// Maps that the archive is expected to serve. Empty outside sweeps.
    probe_maps: Vec<Location>,
}

impl OutageMonitor {
    pub fn new(probe_maps: Vec<Location>) -> OutageMonitor {
        OutageMonitor { streaks: Mutex::default(), probe_maps }
    }

    /// Returns whether a resource that screening `map` needs has an outage.
    pub fn is_blocked(&self, map: &Location) -> bool {
        let streaks = self.streaks.lock().unwrap();
        list_resources(map).iter().any(|resource| streaks.get(resource).is_some_and(FailureStreak::is_outage))
    }

    /// Ends the streaks of the resources that screening `map` used. An outage lasts for the rest of the run.
    pub fn record_success(&self, map: &Location) {
        let resources = list_resources(map);
        self.streaks.lock().unwrap().retain(|resource, streak| streak.is_outage() || !resources.contains(resource));
    }

    /// Adds `error` to the streak of the resource that it concerns, for the entry whose map is `map`.
    pub fn record_failure(&self, map: &Location, error: &Error) {
        let resource = match error.kind() {
            ErrorKind::Device => Resource::Device,
            ErrorKind::Cache => Resource::Cache,
            _ => get_host(map),
        };
        let mut streaks = self.streaks.lock().unwrap();
        let length = streaks.get(&resource).map_or(0, |streak| streak.length) + 1;
        streaks.insert(resource, FailureStreak { length, last_kind: error.kind(), last_message: error.to_string() });
    }

    /// Fails if any resource has had an outage.
    pub fn check(&self) -> Result<()> {
        match self.streaks.lock().unwrap().values().find(|streak| streak.is_outage()) {
            Some(streak) => Err(Error::new(streak.last_kind, streak.last_message.clone())
                .context(format!("stopped after {} consecutive failures; the last one", streak.length))),
            None => Ok(()),
        }
    }

    /// Attributes a failure to fetch the listed `map` to its entry if the host serves a probe map, and otherwise to the
    /// host. The response alone does not show which: a host whose storage is offline answers 404 for every file, and a
    /// healthy host answers 403 or 500 for a file that it cannot read.
    pub fn attribute_fetch_error(&self, archive: &Archive, map: &Location, error: Error) -> Error {
        if error.is::<ChecksumMismatch>() {
            // It counts as an attempt, and a streak also stops the run, because each failure costs a whole download.
            self.record_failure(map, &error);
            return error;
        }
        let is_refusal = error
            .downcast_ref()
            .is_some_and(|Refusal { url, .. }| matches!(map, Location::Url(map_url) if map_url == url));
        let is_ambiguous = is_refusal || matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Fetch);
        let mut other_maps = self.probe_maps.iter().filter(|&other| other != map).peekable();
        if !is_ambiguous || other_maps.peek().is_none() {
            error
        } else if !other_maps.any(|other| archive.is_served(other)) {
            error.with_kind(ErrorKind::HostUnavailable).context("the archive serves no other listed map either")
        } else if is_refusal {
            error.with_kind(ErrorKind::Fetch)
        } else {
            error
        }
    }
}

fn get_host(map: &Location) -> Resource {
    match map {
        Location::Url(url) => Resource::Host(url.origin().ascii_serialization()),
        Location::File(_) => Resource::Host(String::new()),
    }
}

fn list_resources(map: &Location) -> Vec<Resource> {
    match map {
        Location::Url(_) => vec![get_host(map), Resource::Device, Resource::Cache],
        Location::File(_) => vec![get_host(map), Resource::Device],
    }
}
