//! The markup, style and scripts that all pages share.

use std::io::Write;

use crate::error::Result;

const TEMPLATE: &str = include_str!("assets/page.html");
const STYLE: &str = include_str!("assets/page.css");
const COMMON_SCRIPTS: [&str; 2] = [include_str!("assets/elements.js"), include_str!("assets/charts.js")];

/// Writes a page that runs `scripts` on the data in `json`.
pub fn write_page(json: &str, scripts: &[&str], out: &mut impl Write) -> Result<()> {
    out.write_all(TEMPLATE.replacen("/* style */", STYLE, 1).as_bytes())?;
    // Without `<`, the data can neither close its element nor open a comment.
    writeln!(out, "<script id=\"data\" type=\"application/json\">{}</script>", json.replace('<', "\\u003c"))?;
    writeln!(out, "<script>\n\"use strict\";\n{}{}</script>", COMMON_SCRIPTS.concat(), scripts.concat())?;
    Ok(())
}
