//! Partitioning of entries among processes.

use std::fmt;
use std::str::FromStr;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Classify, Error, ErrorKind, Result};

/// One of several disjoint subsets of the entries, parsed from `I/N`. An id's shard is the same in every release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// From 1 to `count`.
    index: u64,
    count: u64,
}

impl Shard {
    /// The shard that contains every entry.
    pub const ALL: Shard = Shard { index: 1, count: 1 };

    /// Returns whether `id` hashes to this shard.
    pub fn contains_id(self, id: &str) -> bool {
        xxh3_64(id.as_bytes()) % self.count + 1 == self.index
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Shard> {
        let parse =
            |(index, count): (&str, &str)| Some(Shard { index: index.parse().ok()?, count: count.parse().ok()? });
        let shard = text.split_once('/').and_then(parse).filter(|shard| (1..=shard.count).contains(&shard.index));
        shard.or_kind(ErrorKind::InvalidArgument, || "expected I/N with I from 1 to N, such as 1/4")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_partition_ids_evenly() {
        let shards: Vec<Shard> = (1..=4).map(|index| format!("{index}/4").parse().unwrap()).collect();
        let ids: Vec<_> = (0..4000).map(|number| format!("EMD-{number:04}")).collect();
        assert!(ids.iter().all(|id| shards.iter().filter(|shard| shard.contains_id(id)).count() == 1));
        assert!(
            shards.iter().all(|shard| (900..1100).contains(&ids.iter().filter(|id| shard.contains_id(id)).count()))
        );
    }

    #[test]
    fn parse_rejects_index_outside_one_to_count() {
        for text in ["0/4", "5/4", "1/0", "2", "a/b"] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
