//! Epitope binning across entries, from the tables alone.
//!
//! [`EpitopeSet`] groups the stored antigen chains by sequence, and expresses every epitope in its antigen's columns.
//! [`Competition`] superposes the antibodies that share an antigen, and clusters those that compete.

mod alignment;
mod analysis;
mod binning;
mod envelope;
mod epitopes;
mod grouping;
mod pairs;

pub use analysis::{Competition, CompetitionSummary, update_competition};
pub use epitopes::{Antigen, Binder, Entry, EpitopeSet};
