//! Limits on structure files. They bound the memory and time that any input can cost.

use crate::error::{LimitExceeded, Result, ensure};

/// A maximum, with the name of the quantity for error messages.
pub(super) struct Limit {
    subject: &'static str,
    pub max: usize,
}

impl Limit {
    pub fn check(&self, actual: usize) -> Result<()> {
        let (subject, limit, actual) = (self.subject, self.max as u64, actual as u64);
        ensure!(actual <= limit, InvalidStructure, LimitExceeded { subject, limit, actual });
        Ok(())
    }
}

pub(super) const ATOM_COUNT: Limit = Limit { subject: "the atom count", max: 20_000_000 };
pub(super) const CHAIN_COUNT: Limit = Limit { subject: "the chain count", max: 200_000 };
pub(super) const IDENTIFIER_BYTES: Limit = Limit { subject: "the length of a name or id in bytes", max: 256 };
pub(super) const CIF_COLUMN_COUNT: Limit = Limit { subject: "the column count of an mmCIF category", max: 1000 };
pub(super) const CIF_ROW_BYTES: Limit =
    Limit { subject: "the size of an mmCIF row or text field in bytes", max: 16 << 20 };
/// The largest capsids and helices in the PDB have a few thousand operators.
pub(super) const OPERATOR_COUNT: Limit = Limit { subject: "the number of symmetry operators", max: 100_000 };
pub(super) const FACTOR_COUNT: Limit = Limit { subject: "the number of factors in an operator product", max: 4 };
/// Each of these is compared with every other operator, to remove duplicates.
pub(super) const EXTRA_COPY_COUNT: Limit = Limit { subject: "the number of NCS operators and model copies", max: 2000 };
pub(super) const CHAIN_LIST_LENGTH: Limit =
    Limit { subject: "the total length of the assembly's chain lists", max: 1_000_000 };
/// Deposited files compress by a factor of about 5.
pub(super) const COMPRESSION_RATIO: Limit = Limit { subject: "the gzip compression ratio", max: 100 };
