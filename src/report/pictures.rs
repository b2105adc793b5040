//! The pictures that a page embeds.

use std::collections::HashMap;
use std::io::Write;

use base64::prelude::*;

use crate::error::Result;
use crate::schema::rows::{CandidateRow, Keyed, MatchOutcome, PictureRow};
use crate::template::Template;

/// The number of pictures in one element of the page. The script parses an element only to show one of its pictures.
pub const PICTURES_PER_BLOCK: usize = 256;
const VIEW_HALF_WIDTH_ANGSTROM: f64 = 48.0;
/// The distance between the outline and the backbone.
const OUTLINE_MARGIN_ANGSTROM: f64 = 4.0;

/// Returns an SVG path around `template` in both views of a picture, in Å from its top left corner. Every
/// picture is in the template's frame, so one path fits all.
pub fn render_outline(template: &Template) -> String {
    let render_view = |horizontal_axis: usize| {
        let find_support_point = |degrees: u32| {
            let (sin, cos) = f64::from(degrees).to_radians().sin_cos();
            let backbone = template.backbone.iter();
            let points = backbone.map(|residue| (residue.ca()[horizontal_axis], residue.ca().z));
            let (x, z) = points.max_by(|a, b| (a.0 * cos + a.1 * sin).total_cmp(&(b.0 * cos + b.1 * sin)))?;
            let left = (2 * horizontal_axis + 1) as f64 * VIEW_HALF_WIDTH_ANGSTROM + x + OUTLINE_MARGIN_ANGSTROM * cos;
            let top = VIEW_HALF_WIDTH_ANGSTROM - z - OUTLINE_MARGIN_ANGSTROM * sin;
            Some(format!("{left:.1},{top:.1}"))
        };
        format!("M{}Z", (0..360).step_by(10).filter_map(find_support_point).collect::<Vec<_>>().join(" "))
    };
    render_view(0) + &render_view(1)
}

/// The result of matching each detection, by entry id and rank.
pub type Outcomes<'a> = HashMap<(&'a str, u32), MatchOutcome>;
/// The rank of the candidate whose picture represents an entry, by id.
pub type ThumbnailRanks<'a> = HashMap<&'a str, u32>;

/// Selects each entry's best unmodelled detection, or else its best false one, or else its best candidate.
pub fn select_thumbnails<'a>(candidates: &[&'a Keyed<CandidateRow>], outcomes: &Outcomes) -> ThumbnailRanks<'a> {
    let get_priority = |Keyed { id, row }: &Keyed<CandidateRow>| {
        let outcome = outcomes.get(&(&**id, row.detection.rank)).filter(|_| row.detection.forced != Some(true));
        let differs_from = |expected| outcome != Some(&expected);
        (differs_from(MatchOutcome::Unmodelled), differs_from(MatchOutcome::False), !row.accepted, row.detection.rank)
    };
    let entries = candidates.chunk_by(|a, b| a.id == b.id);
    let thumbnails = entries.filter_map(|rows| rows.iter().copied().min_by_key(|row| get_priority(row)));
    thumbnails.map(|Keyed { id, row }| (&**id, row.detection.rank)).collect()
}

/// The pictures that fit within a page's size limit.
pub struct Gallery {
    pngs: Vec<Vec<u8>>,
    /// The index into `pngs`, by entry id and rank.
    indices: HashMap<(String, u32), usize>,
    pub omitted_count: usize,
}

impl Gallery {
    /// Selects the `thumbnails` among `pictures`, then the others by rank, until their encoded size reaches `max_bytes`.
    pub fn new(mut pictures: Vec<Keyed<PictureRow>>, thumbnails: &ThumbnailRanks, max_bytes: u64) -> Gallery {
        pictures
            .sort_by_cached_key(|Keyed { id, row }| (thumbnails.get(&**id) != Some(&row.rank), row.rank, id.clone()));
        let get_encoded_length = |picture: &Keyed<PictureRow>| 4 * picture.row.png.len().div_ceil(3) as u64;
        let remaining_sizes = pictures.iter().scan(max_bytes, |remaining_bytes, picture| {
            *remaining_bytes = remaining_bytes.checked_sub(get_encoded_length(picture))?;
            Some(*remaining_bytes)
        });
        let included_count = remaining_sizes.count();
        let omitted_count = pictures.len() - included_count;
        let included = pictures.into_iter().take(included_count).enumerate();
        let (indices, pngs) = included.map(|(index, Keyed { id, row })| (((id, row.rank), index), row.png)).unzip();
        Gallery { pngs, indices, omitted_count }
    }

    pub fn get_index(&self, id: &str, rank: u32) -> Option<usize> {
        self.indices.get(&(id.to_owned(), rank)).copied()
    }

    pub fn write_blocks(&self, out: &mut impl Write) -> Result<()> {
        for (index, block) in self.pngs.chunks(PICTURES_PER_BLOCK).enumerate() {
            let encoded: Vec<String> = block.iter().map(|png| BASE64_STANDARD.encode(png)).collect();
            writeln!(out, "<script id=\"pictures-{index}\" type=\"text/plain\">{}</script>", encoded.join(" "))?;
        }
        Ok(())
    }
}
