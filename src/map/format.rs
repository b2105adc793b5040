//! File suffixes and the header conventions that they select.

/// The header convention of a map file. As in ChimeraX, the suffix selects it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapFormat {
    /// `.map`, `.ccp4` and all EMDB entries. The ORIGIN field is ignored.
    Ccp4,
    /// `.mrc` and unknown suffixes.
    Mrc,
    /// IMOD's `.rec`.
    Rec,
}

impl MapFormat {
    /// Returns the convention for `file_name`, ignoring letter case and compression suffixes.
    pub fn from_file_name(file_name: &str) -> MapFormat {
        let file_name = file_name.to_ascii_lowercase();
        let suffixes = file_name.split_once('.').map_or("", |(_, suffixes)| suffixes);
        match suffixes.rsplit('.').find(|suffix| !matches!(*suffix, "gz" | "bz2")) {
            Some("map" | "ccp4") => MapFormat::Ccp4,
            Some("rec") => MapFormat::Rec,
            _ => MapFormat::Mrc,
        }
    }
}
