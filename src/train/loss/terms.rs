//! The terms of a loss, which are also columns of `curves.parquet`.

use crate::schema::codec::row;

row! {
    /// The weighted terms of a loss.
    #[derive(Copy, Default)]
    pub struct LossTerms {
        occupancy: f64 => "occupancy",
        transport: f64 => "transport",
        offset: f64 => "offset",
        direction: f64 => "direction",
        twist: f64 => "twist",
        kind: f64 => "kind",
        contents: f64 => "contents",
    }
}

impl LossTerms {
    /// Returns the sum of the terms.
    pub fn compute_total(&self) -> f64 {
        self.occupancy + self.transport + self.offset + self.direction + self.twist + self.kind + self.contents
    }
}

impl std::iter::Sum for LossTerms {
    fn sum<I: Iterator<Item = LossTerms>>(terms: I) -> LossTerms {
        terms.fold(LossTerms::default(), |a, b| LossTerms {
            occupancy: a.occupancy + b.occupancy,
            transport: a.transport + b.transport,
            offset: a.offset + b.offset,
            direction: a.direction + b.direction,
            twist: a.twist + b.twist,
            kind: a.kind + b.kind,
            contents: a.contents + b.contents,
        })
    }
}
