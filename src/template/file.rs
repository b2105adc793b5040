//! The safetensors tensors of the templates, and the bundled file.

use std::path::Path;
use std::sync::LazyLock;

use bytemuck::{cast_slice, pod_collect_to_vec};
use half::f16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use xxhash_rust::xxh3::xxh3_64;

use super::class::{AlignedSequences, BackboneResidue, ChainType, Template};
use super::set::TemplateSet;
use crate::error::{Classify, ErrorKind, LimitExceeded, Mismatch, Result, bail, ensure};
use crate::geometry::{Kind, Point, Volume};

/// The stored column of a residue that aligns to no profile column.
const NO_COLUMN: u8 = u8::MAX;
/// The tensor names of a custom class's aligned sequences, by chain.
const ALIGNMENT_NAMES: [&str; 2] = ["alignment1", "alignment2"];
const MAX_FILE_BYTES: u64 = 64 << 20;

const BUNDLED_FILE: &[u8] = include_bytes!("../../assets/templates.safetensors");

impl Template {
    /// Returns the bundled template for `kind`, which must be an antibody class.
    pub fn for_kind(kind: Kind) -> &'static Template {
        TemplateSet::bundled().get_template(kind)
    }
}

impl TemplateSet {
    /// Returns the antibody templates that are compiled into the library.
    pub fn bundled() -> &'static TemplateSet {
        static BUNDLED: LazyLock<TemplateSet> =
            LazyLock::new(|| TemplateSet::from_bytes(BUNDLED_FILE).expect("the bundled template file is valid"));
        &BUNDLED
    }

    /// Returns the digest of the bundled templates.
    pub fn get_bundled_digest() -> &'static str {
        TemplateSet::bundled().get_digest()
    }

    /// Returns the XXH3 hash of the template file, as 16 hexadecimal digits.
    pub fn get_digest(&self) -> &str {
        self.0.digest.get_or_init(|| format!("{:016x}", xxh3_64(&self.to_bytes())))
    }

    /// Reads a template file.
    pub fn load(path: &Path) -> Result<TemplateSet> {
        let read_file = || {
            let actual = std::fs::metadata(path)?.len();
            let limit = LimitExceeded { subject: "the file size in bytes", limit: MAX_FILE_BYTES, actual };
            ensure!(actual <= MAX_FILE_BYTES, InvalidModel, limit);
            TemplateSet::from_bytes(&std::fs::read(path)?)
        };
        read_file().or_kind(ErrorKind::InvalidModel, || format!("cannot use {} as templates", path.display()))
    }

    /// Parses a template file.
    pub fn from_bytes(bytes: &[u8]) -> Result<TemplateSet> {
        let file = SafeTensors::deserialize(bytes).or_kind(ErrorKind::InvalidModel, || "invalid template file")?;
        let mut kinds: Vec<Kind> =
            file.names().into_iter().filter_map(|name| Kind::from_name(name.strip_suffix(".density")?)).collect();
        kinds.sort();
        TemplateSet::from_tensors(&file, "", &kinds)
    }

    /// Reads the templates of `kinds` from the tensors of `file` whose names start with `prefix`.
    pub fn from_tensors(file: &SafeTensors, prefix: &str, kinds: &[Kind]) -> Result<TemplateSet> {
        let read_class = |&kind: &Kind| Ok((kind, read_template(file, &format!("{prefix}{}", kind.name()))?));
        TemplateSet::new(kinds.iter().map(read_class).collect::<Result<_>>()?)
    }

    /// Serialises the templates as a safetensors file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut tensors: Vec<(String, Dtype, Vec<usize>, Vec<u8>)> = Vec::new();
        for (kind, Template { density, origin, backbone, alignments }) in &self.0.classes {
            let mut add_tensor = |name: &str, dtype, shape: &[usize], bytes: &[u8]| {
                tensors.push((format!("{}.{name}", kind.name()), dtype, shape.to_vec(), bytes.to_vec()));
            };
            let to_xyz = |point: Point| <[f32; 3]>::from(point.cast::<f32>());
            let [nx, ny, nz] = density.size;
            let values: Vec<f16> = density.data.iter().copied().map(f16::from_f32).collect();
            let atoms: Vec<_> = backbone.iter().map(|residue| residue.atoms.map(to_xyz)).collect();
            let encode_residue = |residue: &BackboneResidue| {
                [residue.chain_type as u8, residue.column.map_or(NO_COLUMN, |column| column as u8), residue.letter]
            };
            let residues: Vec<u8> = backbone.iter().flat_map(encode_residue).collect();
            add_tensor("density", Dtype::F16, &[nz, ny, nx], cast_slice(&values));
            add_tensor("origin", Dtype::F32, &[3], cast_slice(&to_xyz(*origin)));
            add_tensor("atoms", Dtype::F32, &[backbone.len(), 5, 3], cast_slice(&atoms));
            add_tensor("residues", Dtype::U8, &[backbone.len(), 3], &residues);
            for (name, sequences) in ALIGNMENT_NAMES.into_iter().zip(alignments) {
                add_tensor(name, Dtype::U8, &[sequences.len(), sequences[0].len()], &sequences.concat());
            }
        }
        let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).expect("the shape matches the length"))
        });
        safetensors::serialize(views, None).expect("the tensors are valid")
    }
}

fn read_template(file: &SafeTensors, prefix: &str) -> Result<Template> {
    let find_tensor = |name: &str| file.tensor(&format!("{prefix}.{name}"));
    let get_tensor = |name: &str| find_tensor(name).or_kind(ErrorKind::InvalidModel, || "invalid template file");
    let to_point = |xyz: [f32; 3]| Point::from(xyz.map(f64::from));
    let (density, origin) = (get_tensor("density")?, get_tensor("origin")?);
    let &[nz, ny, nx] = density.shape() else {
        bail!(InvalidModel, Mismatch::new("the rank of the template density", 3, density.shape().len()));
    };
    let Ok(origin) = bytemuck::try_pod_read_unaligned(origin.data()) else {
        bail!(InvalidModel, Mismatch::new("the size of the template origin in bytes", 12, origin.data().len()));
    };
    let data = pod_collect_to_vec::<u8, f16>(density.data()).into_iter().map(f16::to_f32).collect();
    let decode_residue = |(atoms, &[role, column, letter]): ([[f32; 3]; 5], &[u8; 3])| BackboneResidue {
        chain_type: if role == ChainType::Heavy as u8 { ChainType::Heavy } else { ChainType::Light },
        column: (column != NO_COLUMN).then_some(column.into()),
        letter,
        atoms: atoms.map(to_point),
    };
    let atoms = pod_collect_to_vec(get_tensor("atoms")?.data());
    let backbone = atoms.into_iter().zip(get_tensor("residues")?.data().as_chunks().0).map(decode_residue).collect();
    let split_rows = |tensor: TensorView| -> AlignedSequences {
        let column_count = tensor.shape().last().map_or(1, |&count| count.max(1));
        tensor.data().chunks_exact(column_count).map(<[u8]>::to_vec).collect()
    };
    let alignments = ALIGNMENT_NAMES.into_iter().map_while(|name| find_tensor(name).ok()).map(split_rows).collect();
    Ok(Template { density: Volume { size: [nx, ny, nz], data }, origin: to_point(origin), backbone, alignments })
}
