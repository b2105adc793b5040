//! Sequence profiles of antibody variable domains, and local alignment to them.
//!
//! A profile is a BLOSUM62 mixture of a few germline-like sequences. Its columns give a common numbering to all domains
//! of one chain type, which pairs a structure's residues with a template's.

use std::sync::LazyLock;

use crate::structure::AMINO_ACIDS;
use crate::template::ChainType;

// Spaces separate the IMGT framework regions from the CDRs. `-` is a gap, and `X` is any residue.
const HEAVY_SEQUENCES: [&str; 6] = [
    "EVQLVESGGGLVQPGGSLRLSCAAS GFTFSSYA MSWVRQAPGKGLEWVSA ISGSGGST YYADSVKGRFTISRDNSKNTLYLQMNSLRAEDTAVYYC ARXXXXXXXFDY WGQGTLVTVSS",
    "QVQLVQSGAEVKKPGASVKVSCKAS GYTFTSYG ISWVRQAPGQGLEWMGW ISAYNGNT NYAQKFQGRVTMTTDTSTSTAYMELSSLRSEDTAVYYC ARXXXXXXXMDV WGQGTTVTVSS",
    "QVQLQESGPGLVKPSETLSLTCTVS GGSISSYY WSWIRQPPGKGLEWIGY IYY-SGST NYNPSLKSRVTISVDTSKNQFSLKLSSVTAADTAVYYC ARXXXXXXXFDI WGQGTMVTVSS",
    "QVQLQQSGAELVRPGASVKLSCKAS GYTFTDYW MHWVKQRPGQGLEWIGR IDPNSGGT KYNEKFKGKATLTADKSSSTAYMQLSSLTSEDSAVYFC TRXXXXXXXFAY WGAGTSLTVSA",
    "QVQLQESGGGSVQAGGSLRLSCAAS GRTFSSYA MGWFRQAPGKEREFVAA ISWSGGST YYADSVKGRFTISRDNAKNTVYLQMNSLKPEDTAVYYC AAXXXXXXXYDY WGQGTQVTVSS",
    "-QSLEESGGRLVTPGTPLTLTCTVS GFSLSSYA MSWVRQAPGKGLEWIGI ISS-SGST YYASWAKGRFTISKT--STTVDLKITSPTTEDTATYFC ARXXXXXXXFNL WGPGTLVTVSS",
];
const LIGHT_SEQUENCES: [&str; 8] = [
    "DIQMTQSPSSLSASVGDRVTITCRAS QSISSY LNWYQQKPGKAPKLLIY AAS SLQSGVPSRFSGSGSGTDFTLTISSLQPEDFATYYC QQSYSTPLT FGQGTKVEIK",
    "EIVLTQSPATLSLSPGERATLSCRAS QSVSSY LAWYQQKPGQAPRLLIY GAS SRATGIPDRFSGSGSGTDFTLTISRLEPEDFAVYYC QQYGSSPWT FGGGTKLEIK",
    "DIVMTQTPLSLPVSLGDQASISCRSS QSLNTY LHWYLQKPGQSPKLLIY KVS NRFSGVPDRFSGSGSGTDFTLKISRVEAEDLGVYYC MQGTHVPYT FGAGTKLELK",
    "QIVLTQSPAIMSASPGEKVTMTCSAS SSV-SY MHWYQQKSGTSPKRWIY DTS KLASGVPARFSGSGSGTSYSLTISSMEAEDAATYYC QQWSSNPPT FGSGTKLEIK",
    "QSVLTQ-PPSVSGAPGQRVTISCTGS SNIGNY VSWYQQLPGTAPKLLIY GNS NRPSGVPDRFSGSKSGTSASLAITGLQAEDEADYYC QSYDSSLWV FGGGTKLTVL",
    "QSALTQ-PASVSGSPGQSITISCTGT SDVGNY VSWYQQHPGKAPKLMIY EVS KRPSGVSNRFSGSKSGNTASLTISGLQAEDEADYYC SSYTSSSYV FGTGTKVTVL",
    "SYELTQ-PPSVSVSPGQTARITCSGD NLGSKY AHWYQQKPGQAPVLVIY DDS DRPSGIPERFSGSNSGNTATLTISRVEAGDEADYYC QVWDSSSVV FGGGTKLTVL",
    "QAVVTQ-ESALTTSPGETVTLTCRSS GAVTNY ANWVQEKPDHLFTGLIG GTN NRAPGVPARFSGSLIGDKAALTITGAQTEDEAIYFC ALWYSNHWV FGGGTKLTVL",
];

/// The substitution matrix of Henikoff and Henikoff (1992), in half bits, in the order of [`AMINO_ACIDS`].
#[rustfmt::skip]
const BLOSUM62: [[i8; 20]; 20] = [
    [ 4,-1,-2,-2, 0,-1,-1, 0,-2,-1,-1,-1,-1,-2,-1, 1, 0,-3,-2, 0],
    [-1, 5, 0,-2,-3, 1, 0,-2, 0,-3,-2, 2,-1,-3,-2,-1,-1,-3,-2,-3],
    [-2, 0, 6, 1,-3, 0, 0, 0, 1,-3,-3, 0,-2,-3,-2, 1, 0,-4,-2,-3],
    [-2,-2, 1, 6,-3, 0, 2,-1,-1,-3,-4,-1,-3,-3,-1, 0,-1,-4,-3,-3],
    [ 0,-3,-3,-3, 9,-3,-4,-3,-3,-1,-1,-3,-1,-2,-3,-1,-1,-2,-2,-1],
    [-1, 1, 0, 0,-3, 5, 2,-2, 0,-3,-2, 1, 0,-3,-1, 0,-1,-2,-1,-2],
    [-1, 0, 0, 2,-4, 2, 5,-2, 0,-3,-3, 1,-2,-3,-1, 0,-1,-3,-2,-2],
    [ 0,-2, 0,-1,-3,-2,-2, 6,-2,-4,-4,-2,-3,-3,-2, 0,-2,-2,-3,-3],
    [-2, 0, 1,-1,-3, 0, 0,-2, 8,-3,-3,-1,-2,-1,-2,-1,-2,-2, 2,-3],
    [-1,-3,-3,-3,-1,-3,-3,-4,-3, 4, 2,-3, 1, 0,-3,-2,-1,-3,-1, 3],
    [-1,-2,-3,-4,-1,-2,-3,-4,-3, 2, 4,-2, 2, 0,-3,-2,-1,-2,-1, 1],
    [-1, 2, 0,-1,-3, 1, 1,-2,-1,-3,-2, 5,-1,-3,-1, 0,-1,-3,-2,-2],
    [-1,-1,-2,-3,-1, 0,-2,-3,-2, 1, 2,-1, 5, 0,-2,-1,-1,-1,-1, 1],
    [-2,-3,-3,-3,-2,-3,-3,-3,-1, 0, 0,-3, 0, 6,-4,-2,-2, 1, 3,-1],
    [-1,-2,-2,-1,-3,-1,-1,-2,-2,-3,-3,-1,-2,-4, 7,-1,-1,-4,-3,-2],
    [ 1,-1, 1, 0,-1, 0, 0, 0,-1,-2,-2, 0,-1,-2,-1, 4, 1,-3,-2,-2],
    [ 0,-1, 0,-1,-1,-1,-1,-2,-2,-1,-1,-1,-1,-2,-1, 1, 5,-2,-2, 0],
    [-3,-3,-4,-4,-2,-2,-3,-2,-2,-3,-2,-3,-1, 1,-4,-3,-2,11, 2,-3],
    [-2,-2,-2,-3,-2,-1,-2,-3, 2,-1,-1,-2,-1, 3,-3,-2,-2, 2, 7,-1],
    [ 0,-3,-3,-3,-1,-2,-2,-3,-3, 3, 1,-2, 1,-1,-2,-2, 0,-3,-1, 4],
];

/// Scores are stored as integers, in BLOSUM62 units multiplied by this factor.
const SCORE_SCALE: f64 = 10.0;
/// The gap opening and gap extension penalties in framework regions.
const FRAMEWORK_GAP_PENALTY: (i32, i32) = (110, 10);
/// The same in CDRs, which vary in length: a bovine CDR H3 has up to 60 residues.
const CDR_GAP_PENALTY: (i32, i32) = (30, 3);

pub(super) struct Profile {
    pub columns: Vec<ProfileColumn>,
}

pub(super) struct ProfileColumn {
    /// The region index, from 0 to 6: FR1, CDR1, FR2, CDR2, FR3, CDR3, FR4.
    region: usize,
    /// The score of each amino acid, followed by that of an unknown residue.
    scores: [i32; 21],
    gap: (i32, i32),
}

impl ProfileColumn {
    pub fn is_framework(&self) -> bool {
        self.region.is_multiple_of(2)
    }
}

/// The best local alignment.
pub(super) struct Alignment {
    /// The alignment score, in BLOSUM62 units.
    pub score: f64,
    /// The aligned profile columns and residue indices, both ascending.
    pub pairs: Vec<(usize, usize)>,
}

fn get_amino_acid_index(letter: u8) -> usize {
    AMINO_ACIDS.iter().position(|&(candidate, _)| candidate == letter).unwrap_or(AMINO_ACIDS.len())
}

impl Profile {
    pub fn for_role(role: ChainType) -> &'static Profile {
        static PROFILES: LazyLock<[Profile; 2]> =
            LazyLock::new(|| [Profile::from_sequences(&HEAVY_SEQUENCES), Profile::from_sequences(&LIGHT_SEQUENCES)]);
        &PROFILES[role as usize]
    }

    /// Creates the profile of aligned `sequences`. Gaps cost less in CDRs, and where over a tenth of them have one.
    pub fn from_sequences(sequences: &[impl AsRef<[u8]>]) -> Profile {
        let first = sequences[0].as_ref();
        let create_column = |column_index: usize| {
            let mut counts = [0.0; 21];
            for letter in sequences.iter().map(|sequence| sequence.as_ref()[column_index]).filter(|&c| c != b'-') {
                counts[get_amino_acid_index(letter)] += 1.0;
            }
            let letter_count: f64 = counts.iter().sum();
            let get_score = |a: usize, b: usize| BLOSUM62.get(a).and_then(|row| row.get(b)).copied().unwrap_or(0);
            let sum_odds = |b| {
                let observed = counts.iter().enumerate().filter(|(_, count)| **count > 0.0);
                observed.map(|(a, count)| count * (f64::from(get_score(a, b)) / 2.0).exp2()).sum::<f64>()
            };
            let scores =
                std::array::from_fn(|b| (2.0 * SCORE_SCALE * (sum_odds(b) / letter_count).log2()).round() as i32);
            let region = first[..column_index].iter().filter(|&&c| c == b' ').count();
            let is_variable = region % 2 == 1 || letter_count < 0.9 * sequences.len() as f64;
            ProfileColumn { region, scores, gap: if is_variable { CDR_GAP_PENALTY } else { FRAMEWORK_GAP_PENALTY } }
        };
        Profile {
            columns: (0..first.len()).filter(|&column_index| first[column_index] != b' ').map(create_column).collect(),
        }
    }

    /// Returns the column of the conserved residue with `imgt_number` 23, 41, 104, 118 or 122.
    pub fn find_conserved_column(&self, role: ChainType, imgt_number: u32) -> Option<usize> {
        let find_region_start = |region| self.columns.partition_point(|column| column.region < region);
        match imgt_number {
            // Heavy chains have no position 10.
            23 => Some(if role == ChainType::Heavy { 21 } else { 22 }),
            41 => Some(find_region_start(2) + 2),
            104 => Some(find_region_start(5) - 1),
            118 => Some(find_region_start(6)),
            122 => Some(find_region_start(6) + 4),
            _ => None,
        }
    }

    /// Returns the best local alignment of `sequence`, by the Smith-Waterman algorithm with Gotoh's affine gaps.
    pub fn align(&self, sequence: &[u8]) -> Alignment {
        const STOP: u8 = 0;
        const MATCH: u8 = 1;
        const INSERT: u8 = 2;
        const DELETE: u8 = 3;
        const INSERT_EXTENDS: u8 = 4;
        const DELETE_EXTENDS: u8 = 8;

        let width = self.columns.len();
        let mut traceback = vec![STOP; width * sequence.len()];
        // For each column in the row above: the best score, and the best that ends in an insertion.
        let mut above = vec![(0, 0); width];
        let (mut best_score, mut end) = (0, None);
        for (row, (traceback, &letter)) in traceback.chunks_mut(width).zip(sequence).enumerate() {
            let letter = get_amino_acid_index(letter);
            let (mut diagonal, mut left, mut deleted) = (0, 0, 0);
            for (column_index, ((column, above), cell)) in
                self.columns.iter().zip(&mut above).zip(traceback).enumerate()
            {
                let (open, extend) = column.gap;
                let inserted = (above.0 - open).max(above.1 - extend);
                let extension_flags = (INSERT_EXTENDS * u8::from(inserted > above.0 - open))
                    | (DELETE_EXTENDS * u8::from(deleted - extend > left - open));
                deleted = (left - open).max(deleted - extend);
                let paired = diagonal + column.scores[letter];
                left = paired.max(inserted).max(deleted).max(0);
                let gap = if left == inserted { INSERT } else { DELETE };
                let operation = if left == paired { MATCH } else { gap };
                *cell = extension_flags | if left == 0 { STOP } else { operation };
                (diagonal, *above) = (above.0, (left, inserted));
                if left > best_score {
                    (best_score, end) = (left, Some((column_index, row)));
                }
            }
        }

        let (mut pairs, mut in_gap) = (Vec::new(), None);
        while let Some((column_index, row)) = end {
            let cell = traceback[row * width + column_index];
            (end, in_gap) = match in_gap.unwrap_or(cell & 3) {
                MATCH => {
                    pairs.push((column_index, row));
                    (column_index.checked_sub(1).zip(row.checked_sub(1)), None)
                }
                INSERT => (Some(column_index).zip(row.checked_sub(1)), (cell & INSERT_EXTENDS != 0).then_some(INSERT)),
                DELETE => (column_index.checked_sub(1).zip(Some(row)), (cell & DELETE_EXTENDS != 0).then_some(DELETE)),
                _ => break,
            };
        }
        pairs.reverse();
        Alignment { score: f64::from(best_score) / SCORE_SCALE, pairs }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alignment_finds_conserved_residues_for_any_cdr3_length() {
        for (role, sequences) in [(ChainType::Heavy, &HEAVY_SEQUENCES[..]), (ChainType::Light, &LIGHT_SEQUENCES[..])] {
            let profile = Profile::for_role(role);
            for (sequence, extra) in sequences.iter().flat_map(|s| [0, 3, 40].map(|extra| (s, extra))) {
                let mut regions: Vec<String> = sequence.split(' ').map(|region| region.replace('-', "")).collect();
                regions[5].insert_str(4, &"G".repeat(extra));
                let sequence = format!("MKKLLPT{}HHHHHH", regions.concat()).into_bytes();
                let pairs = profile.align(&sequence).pairs;
                let get_letter = |imgt_number| {
                    pairs
                        .iter()
                        .find(|p| Some(p.0) == profile.find_conserved_column(role, imgt_number))
                        .map(|p| sequence[p.1])
                };
                let expected = if role == ChainType::Heavy { b"CWCWT" } else { b"CWCFT" };
                assert_eq!([23, 41, 104, 118, 122].map(get_letter), expected.map(Some), "{regions:?}");
            }
        }
    }

    #[test]
    fn blosum62_is_symmetric() {
        assert!((0..20).all(|a| (0..20).all(|b| BLOSUM62[a][b] == BLOSUM62[b][a])));
    }
}
