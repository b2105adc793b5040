//! The HTML report: one page that embeds its data, pictures, style and scripts.
//!
//! The scripts build the page from the data and render one page of rows at a time, so the number of entries does not
//! affect responsiveness. Users' text is embedded only as JSON, and enters the document only as text nodes.

mod comparison;
mod competition;
mod json;
mod page;
mod pictures;
mod results;
mod training;

pub use comparison::{Comparison, ComparisonRow, ComparisonSide, write_comparison_page};
pub use results::{ReportSummary, write_results_page};
pub use training::write_training_page;
