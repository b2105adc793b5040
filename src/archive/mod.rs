//! Access to EMDB, the PDB, other URLs and local files: listings, metadata, downloads and the download cache.

mod cache;
mod checksum;
mod emdb;
mod http;
mod json;
mod listing;
mod load;
mod location;
mod metadata;
mod pdb;
mod reader;
mod source;

pub(crate) use checksum::ChecksumMismatch;
pub(crate) use http::Refusal;
pub use http::{NotFound, RequestPolicy, Requirement};
pub use listing::{Listing, parse_search_reply};
pub use location::Location;
pub use metadata::EmdbMetadata;
pub use pdb::check_pdb_template;
pub use reader::{Archive, ArchiveConfig};
