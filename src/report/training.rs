//! The page of a training's curves.

use std::io::Write;

use super::page::write_page;
use crate::error::Result;

/// Writes the page for `json`, which has the layout that `assets/training.js` reads.
pub fn write_training_page(json: &str, out: &mut impl Write) -> Result<()> {
    write_page(json, &[include_str!("assets/training.js")], out)
}
